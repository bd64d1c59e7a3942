"""A process that holds the state which a step starts from goes on with its objects, and ends with the same bits."""

import pytest

from steptrain.control import verbs
from steptrain.runs import heartbeat
from tests.support.project_rig import CUT, UNCUT, ProcessRig, ProjectRig, finished
from tests.support.rig import HookedStore, Rig, raising, troubled

pytestmark = pytest.mark.usefixtures("frozen_heap")

TALKATIVE = """
    class Mine(Base):
        def build_datasets(self):
            note("data")
            return {"train": points(40, 1), "test": points(16, 3)} | VALIDATION
        def build_model(self):
            note("model")
            return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 2))
        def shift(self, model):
            print("batch", self.progress.batch)
            self.log("place", self.progress.batch)
            return 0.0
        def on_epoch_end(self, model, metrics):
            note(f"end{self.progress.epoch}")
            model[0].bias.data += metrics["train_loss"]
"""


def talkative(notes, *, validation=True):
    return f"""
    VALIDATION = {'{"validation": points(40, 2)}' if validation else "{}"}
    def note(what):
        with open({str(notes)!r}, "a") as file:
            print(what, file=file)
    {TALKATIVE}"""


class NoPayloadsRead(HookedStore):
    def __init__(self, inner):
        super().__init__(inner, lambda *_: None)

    def read(self, key):
        assert "/payloads/" not in key and "/witnesses/" not in key
        return super().read(key)


@pytest.mark.parametrize(
    ("step", "validation"), [({"batches": 4}, False), ({"epochs": 1}, True), ({"seconds": 1e-9}, True)]
)
def test_nothing_is_built_or_read_again_and_the_outcome_is_that_of_one_step(folder, tmp_path, step, validation):
    whole = finished(folder, talkative(tmp_path / "whole", validation=validation), UNCUT)
    spec = {"step": step, "checkpoint": {"inline_limit_bytes": 0}}
    rig = ProjectRig(folder, talkative(tmp_path / "cut", validation=validation), spec)
    with rig.staying_warm():
        rig.drive(NoPayloadsRead(folder))
    assert (rig.now.result, rig.metrics()) == (whole.now.result, whole.metrics())
    assert (tmp_path / "cut").read_text().split() == ["data", "model", "end0", "end1", "end2"]
    assert [rig.log().count(f"Epoch {epoch} of 3") for epoch in (1, 2, 3)] == [1, 1, 1]
    assert rig.exactness().status == "unchecked"
    assert heartbeat.read(rig.run).repeated_batches == 0


def test_a_cold_step_between_warm_ones_is_checked_against_their_witness(folder, tmp_path):
    whole, rig = (ProjectRig(folder, talkative(tmp_path / "notes"), how) for how in (UNCUT, CUT))
    with rig.staying_warm():
        for _ in range(2):
            rig.deliver("TrainActivity", rig.plan().train_payload())
    with rig.staying_warm():
        assert rig.hash() == whole.hash()
    assert (rig.exactness().status, rig.exactness().checks) == ("verified", 1)


def test_objects_that_another_instance_has_overtaken_are_not_used(folder):
    rig = Rig(folder, CUT)
    with rig.staying_warm():
        rig.deliver("TrainActivity", rig.plan().train_payload())
        here, rig.warm = rig.warm, None
        rig.deliver("TrainActivity", rig.plan().train_payload())
        rig.warm = here
        assert rig.finish()[0] == Rig(folder).finish()[0]
    assert rig.view().exactness.checks == 2


def test_a_duplicate_step_trains_no_further(folder):
    rig = Rig(folder, CUT)
    with rig.staying_warm():
        payload = rig.plan().train_payload()
        assert rig.deliver("TrainActivity", payload) == rig.deliver("TrainActivity", payload)
        assert rig.finish()[0] == Rig(folder).finish()[0]


def test_a_resume_restores_so_that_changed_settings_apply(folder):
    outcomes = []
    for is_warm in (True, False):
        rig = Rig(folder, CUT)
        with rig.staying_warm():
            here, rig.warm = rig.warm, rig.warm if is_warm else None
            rig.deliver("TrainActivity", rig.plan().train_payload())
            rig.pause()
            rig.resume({"optimizer": {"lr": 0.5}})
            outcomes.append(rig.finish())
            rig.warm = here
    assert outcomes[0] == outcomes[1]
    assert outcomes[0][2][-1]["lr"] == 0.5


def test_objects_are_dropped_after_a_failed_batch(folder):
    rig = Rig(folder, CUT, troubled({6: raising(OSError("flaky"))}))
    with rig.staying_warm():
        assert rig.finish()[0] == Rig(folder).finish()[0]
    assert "flaky" in rig.log()


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_real_processes_build_once_and_log_each_batch_once(process_store, warm, tmp_path, workers):
    whole, rig = (
        ProcessRig(
            process_store, talkative(tmp_path / name, validation=False), how | {"resources": {"workers": workers}}
        )
        for name, how in {"whole": UNCUT, "cut": {"step": {"batches": 2}}}.items()
    )
    whole.executor = rig.executor = warm
    assert rig.finish()[::2] == whole.finish()[::2]
    assert (tmp_path / "cut").read_text().split().count("model") == workers
    lines = rig.log().splitlines()
    for prefix in ("", "[worker 1] ")[:workers]:
        assert [line for line in lines if line.startswith(f"{prefix}batch ")] == [
            f"{prefix}batch {n}" for n in range(15)
        ]


def test_a_late_call_of_an_old_generation_is_not_shown_as_a_lost_step(folder):
    rig = Rig(folder, {"step": {"epochs": 1}})
    with rig.staying_warm():
        plan = rig.plan()
        plan.advance(rig.deliver("TrainActivity", plan.train_payload()))
        verbs.pause(rig.settings, rig.record, "pause")
        rig.resume()
        assert rig.deliver("TrainActivity", plan.train_payload())["result"] == {"status": "superseded"}
    assert not heartbeat.read(rig.run).working


# A dense layer takes other kernels for a permuted input if its weight requires a gradient, even under no_grad.
SEES_THE_FLAGS = """
    class Mine(Base):
        def on_epoch_end(self, model, metrics):
            model[2].bias.requires_grad_(False)
        def metrics(self, model, batch):
            return {name: float(each.requires_grad) for name, each in model.named_parameters()}
"""
SHARES_ITS_DATA = """
    class Fading(TensorDataset):
        seen = 0
        def __getitem__(self, index):
            self.seen += index < 40
            inputs, label = super().__getitem__(index)
            return inputs / (1 + self.seen / 100), label

    class Mine(Base):
        def build_datasets(self):
            whole = Fading(*points(56, 1).tensors)
            return {"train": Subset(whole, range(40)), "test": Subset(whole, range(40, 56))}
"""


@pytest.mark.parametrize("source", [SEES_THE_FLAGS, SHARES_ITS_DATA], ids=["flags", "data"])
def test_a_warm_evaluation_scores_as_a_cold_one(folder, source):
    spec = UNCUT | {"model": {"freeze": "0"}}
    rig = ProjectRig(folder, source, spec)
    with rig.staying_warm():
        rig.finish()
    assert rig.now.result == finished(folder, source, spec).now.result
