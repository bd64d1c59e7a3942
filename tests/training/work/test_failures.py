"""Breakpoint checkpoints, and which failures are retried."""

import errno
import math

import pytest
import torch

from steptrain.system.scratch import SCRATCH_PREFIX, new_scratch_folder
from steptrain.training.failures import judge
from tests.support.rig import Killed, Rig, Tiny, raising, troubled

EVERY_FOUR = {"checkpoint": {"every_batches": 4, "keep_last": 9}}


def train_calls(rig):
    return [name for name, _ in rig.calls].count("TrainActivity")


def my_buggy_code(*_):
    raise ValueError("no such colour")


def test_a_passing_exception_costs_nothing(folder):
    recipe = troubled({7: my_buggy_code})
    rig = Rig(folder, {}, recipe)
    assert rig.finish() == Rig(folder).finish()
    assert recipe.calls == 16
    breakpoint_ = rig.checkpoints()[-1]
    assert (breakpoint_.batch, breakpoint_.kind, breakpoint_.cause) == (6, "breakpoint", "exception")
    assert "buffers, and they were restored" in breakpoint_.note


def test_an_exception_that_repeats_fails_once_and_can_be_resumed(folder):
    rig = Rig(folder, {}, troubled({7: my_buggy_code, 8: my_buggy_code}))
    rig.drive()
    shown = rig.view()
    assert (shown.status, train_calls(rig)) == ("failed", 2)
    assert "ValueError in batch 7: no such colour" in shown.error.message
    assert "A breakpoint checkpoint holds batch 6" in shown.error.message
    assert "my_buggy_code" in shown.error.traceback
    assert "my_buggy_code" in rig.log()
    assert rig.failure == shown.error.message

    rig.resume()
    assert rig.finish() == Rig(folder).finish()
    assert rig.view().error is None


def test_exceptions_at_different_batches_are_each_retried(folder):
    recipe = troubled(dict.fromkeys(range(2, 28, 2), my_buggy_code))
    assert Rig(folder, {"limits": {"failures": 2}}, recipe).finish() == Rig(folder).finish()


def test_when_the_failed_batch_changed_parameters_the_previous_checkpoint_is_kept(folder):
    def spoil(model, _loss):
        with torch.no_grad():
            model[0].weight.add_(1)
        raise ValueError("too late")

    rig = Rig(folder, EVERY_FOUR, troubled({7: spoil}))
    assert rig.finish() == Rig(folder).finish()
    assert "breakpoint" not in {kept.kind for kept in rig.checkpoints()}
    assert "nothing was saved: checkpoint g1-b4-" in rig.log()


def test_an_exception_inside_the_optimizer_keeps_the_previous_checkpoint(folder):
    class HalfStep(Tiny):
        updates = 0

        def build_optimizer(self, model):
            def fail_once(*_):
                HalfStep.updates += 1
                if HalfStep.updates == 7:
                    raise ValueError("after the update")

            optimizer = super().build_optimizer(model)
            optimizer.register_step_post_hook(fail_once)
            return optimizer

    assert Rig(folder, EVERY_FOUR, HalfStep).finish() == Rig(folder).finish()
    assert HalfStep.updates == 7 + 11


def test_a_wrong_shape_fails_at_once(folder):
    rig = Rig(folder, {}, troubled({1: lambda model, _: model(torch.zeros(2, 5))}))
    rig.drive()
    assert "shapes cannot be multiplied" in rig.view().error.message
    assert (train_calls(rig), rig.checkpoints()) == (1, [])


def test_an_exception_while_building_fails_at_once(folder):
    rig = Rig(folder, {}, type("Broken", (Tiny,), {"build_model": my_buggy_code}))
    rig.drive()
    assert "ValueError in set-up" in rig.view().error.message
    assert train_calls(rig) == 1


def test_passing_trouble_while_building_is_forgotten_once_there_is_progress(folder):
    builds = iter(range(99))

    class Flaky(Tiny):
        def build_model(self):
            if next(builds) in (1, 4):
                raise OSError("the share is away")
            return super().build_model()

    assert Rig(folder, {"step": {"batches": 3}}, Flaky).finish() == Rig(folder).finish()


def test_an_exception_in_the_evaluation_names_the_test_batch(folder):
    rig = Rig(folder, {}, type("Broken", (Tiny,), {"metrics": my_buggy_code}))
    rig.drive()
    assert "ValueError in test batch 1" in rig.view().error.message
    assert rig.checkpoints()[0].batch == 15


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_loss_that_is_not_finite_fails_once_and_keeps_the_last_good_checkpoint(folder, value):
    rig = Rig(folder, EVERY_FOUR, troubled({7: lambda _, loss: loss * value}))
    rig.drive()
    shown = rig.view()
    assert (shown.error.code, train_calls(rig)) == ("diverged", 1)
    assert f"the loss is {value} at batch 7" in shown.error.message
    assert [kept.batch for kept in rig.checkpoints()] == [4]


def test_weights_that_are_not_finite_are_never_committed(folder):
    def nan_gradient(model, loss):
        model[0].weight.register_hook(lambda gradient: gradient * math.nan)

    rig = Rig(folder, EVERY_FOUR, troubled({8: nan_gradient}))
    rig.drive()
    assert "the weights are not finite" in rig.view().error.message
    assert [kept.batch for kept in rig.checkpoints()] == [4]


def test_kills_without_progress_back_off_and_end_the_run(folder):
    rig = Rig(folder, {}, troubled(dict.fromkeys(range(1, 99), raising(Killed()))))
    rig.drive()
    assert rig.waits == [0.5, 1, 2, 4, 8, 16, 32, 60, 60]
    assert rig.failure.startswith("10 attempts in a row failed without progress")
    assert rig.log().count("An attempt failed") == 10


def test_any_number_of_kills_is_survived_while_there_is_progress(folder):
    spec = {"epochs": 8, "limits": {"failures": 2}, "checkpoint": {"every_batches": 1}, "step": {"epochs": None}}
    rig = Rig(folder, spec, troubled(dict.fromkeys(range(2, 99, 2), raising(Killed()))))
    assert rig.finish() == Rig(folder, {"epochs": 8}).finish()
    assert rig.waits == [0.5] * 39


def test_an_evaluation_that_keeps_dying_ends_the_run(folder):
    rig = Rig(folder, {"limits": {"failures": 3}}, type("Dying", (Tiny,), {"metrics": raising(Killed())}))
    rig.drive()
    assert rig.failure.startswith("3 attempts")


@pytest.mark.parametrize("cause", ["sigterm", "interrupt", "parent_died"])
def test_a_signal_commits_the_batch_in_hand_and_the_step_goes_on_later(folder, cause):
    recipe = troubled({7: lambda *_: setattr(rig.job, "interruption", cause)})
    rig = Rig(folder, {}, recipe)
    assert rig.finish() == Rig(folder).finish()
    assert [(kept.batch, kept.cause) for kept in rig.checkpoints()] == [(15, None), (7, cause)]
    assert (recipe.calls, rig.view().steps) == (15, [{"epochs": 3, "batches": 15}])


@pytest.mark.parametrize(
    ("trouble", "memory"),
    [
        (lambda *_: bytearray(2**60), "machine"),
        (lambda *_: torch.empty(2**60, dtype=torch.uint8), "machine"),
        (raising(OSError(errno.ENOMEM, "Cannot allocate memory")), "machine"),
        (raising(torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")), "GPU"),
    ],
)
def test_a_lack_of_memory_is_named_with_its_fix(folder, trouble, memory):
    rig = Rig(folder, {}, troubled({7: trouble, 8: trouble}))
    rig.drive()
    assert rig.view().error.code == "out_of_memory"
    assert f"in batch 7: the {memory} ran out of memory. Lower batch_size" in rig.view().error.message.splitlines()[0]


def test_a_lack_of_memory_in_set_up_is_not_blamed_on_the_batch_size(folder):
    class Huge(Tiny):
        def build_model(self):
            return torch.nn.Linear(2**28, 2**28)

    rig = Rig(folder, {}, Huge)
    rig.drive()
    assert "in set-up: the machine ran out of memory. Build a smaller model" in rig.view().error.message


@pytest.mark.parametrize("word", ["x", "/", SCRATCH_PREFIX, "to have 1"])
def test_an_error_with_megabytes_of_text_is_cleaned(word):
    """In quadratic time this would take hours."""
    error = RuntimeError(f"{new_scratch_folder() / 'train.py'} {word * (2_000_000 // len(word))}")
    assert judge(error, None, str)[0].error.message.startswith(f"RuntimeError in set-up: train.py {word}")
