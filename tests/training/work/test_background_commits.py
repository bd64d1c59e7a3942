"""Checkpoints are written while training goes on."""

import threading

from steptrain.errors import UnavailableError
from tests.support.rig import HookedStore, Killed, Rig, Tiny, troubled

EVERY_SIXTH = {"checkpoint": {"every_batches": 6, "keep_last": 9}}
FOUR_A_STEP = {"step": {"batches": 4}, "checkpoint": {"keep_last": 9}}


def test_training_goes_on_during_a_write_and_does_not_change_what_is_written(folder):
    trained_on, waits = threading.Event(), []

    def hold(_verb, key):
        if "-b6-" in key and key.endswith(".model"):
            waits.append(trained_on.wait(30))

    rig = Rig(folder, EVERY_SIXTH, troubled({11: lambda *_: trained_on.set()}))
    rig.finish(HookedStore(folder, hold))
    cut = Rig(folder, {"step": {"batches": 6}, "checkpoint": {"keep_last": 9}})
    cut.finish()

    assert waits == [True]
    assert rig.checkpoints()[-1].batch == 6
    assert rig.checkpoints()[-1].weights_sha256 == cut.checkpoints()[-1].weights_sha256


def test_a_failed_write_is_retried_and_loses_no_metrics(folder):
    refused = []

    def refuse_once(_verb, key):
        if "-b6-" in key and not refused:
            refused.append(key)
            raise UnavailableError("the disk is full")

    rig = Rig(folder, EVERY_SIXTH)
    assert rig.finish(HookedStore(folder, refuse_once)) == Rig(folder).finish()
    assert "the disk is full" in rig.log()


def in_batch(number, action):
    """A recipe that calls `action` whenever it trains that batch, ahead or not."""

    class Acting(Tiny):
        def after_forward(self, model, loss):
            if self.progress.batch == number - 1:
                action()
            return loss

    return Acting


def test_a_warm_step_trains_ahead_while_its_last_checkpoint_is_written(folder):
    trained_ahead, waits = threading.Event(), []

    def hold(_verb, key):
        if "-b8-" in key and key.endswith(".model"):
            waits.append(trained_ahead.wait(30))

    rig, cold = Rig(folder, FOUR_A_STEP, in_batch(9, trained_ahead.set)), Rig(folder, FOUR_A_STEP)
    with rig.staying_warm():
        assert rig.finish(HookedStore(folder, hold)) == cold.finish()
    assert waits == [True]
    assert rig.calls[2][1]["target"] == cold.calls[2][1]["target"], "the batch ahead is not in the step's result"
    assert [each.weights_sha256 for each in rig.checkpoints()] == [each.weights_sha256 for each in cold.checkpoints()]


def test_a_batch_ahead_that_always_kills_the_process_costs_no_batch_before_it(folder):
    died = threading.Event()

    def die():
        died.set()
        raise Killed

    def lose_the_first_write(_verb, key):
        if "-b8-" in key and not lost and died.wait(30):
            lost.append(key)
            raise Killed

    lost, rig = [], Rig(folder, FOUR_A_STEP, in_batch(9, die))
    with rig.staying_warm():
        rig.drive(HookedStore(folder, lose_the_first_write))
    assert lost and rig.failure
    assert rig.checkpoints()[0].batch == 8


def test_a_write_that_fails_during_the_batch_ahead_is_retried(folder):
    trained_ahead, refused = threading.Event(), []

    def refuse_once(_verb, key):
        if "-b8-" in key and not refused and trained_ahead.wait(30):
            refused.append(key)
            raise UnavailableError("the disk is full")

    rig = Rig(folder, FOUR_A_STEP, in_batch(9, trained_ahead.set))
    with rig.staying_warm():
        assert rig.finish(HookedStore(folder, refuse_once)) == Rig(folder, FOUR_A_STEP).finish()
    assert "the disk is full" in rig.log()
