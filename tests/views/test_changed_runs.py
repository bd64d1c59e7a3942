"""What is shown of a run that was resumed, extended or forked with other settings."""

import pytest

from steptrain.control import verbs
from steptrain.errors import ConflictError
from steptrain.views import timeline
from tests.support.rig import Rig, troubled
from tests.views.test_curves import Validated


def changes(rig):
    return [(each.key, each.old, each.new, each.after_batch) for each in timeline.read(rig.run).changes]


@pytest.mark.parametrize(
    ("length", "change", "total"),
    [({}, {}, 100), ({}, {"batch_size": 20}, 49), ({"batches": 15}, {}, 100), ({}, {"batches": 70}, 70)],
)
def test_an_extended_run_has_its_new_length_before_it_trains(folder, length, change, total):
    rig = Rig(folder, length)
    rig.finish()
    rig.resume(epochs=10)
    verbs.pause(rig.settings, rig.record, "pause")
    rig.resume({"epochs": 20} | change)
    assert (rig.view().progress.batches_done, rig.view().progress.batches_total) == (15, total)
    rig.finish()
    assert rig.view().progress.batches_done == total


def test_a_fork_is_compared_with_the_settings_that_trained_its_checkpoint(folder):
    rig = Rig(folder, recipe=troubled({7: lambda *_: rig.pause()}))
    rig.drive()
    early = rig.checkpoints()[0].id
    rig.resume({"optimizer": {"lr": 0.01}})
    rig.finish()
    fork = rig.fork(early)
    for each in (rig, fork, fork.fork()):
        assert changes(each) == [("optimizer.lr", 0.001, 0.01, 7)]
        assert "Changed after batch 7: optimizer.lr from 0.001 to 0.01." in each.log()
    assert changes(rig.fork()) == []


def test_a_fork_with_nothing_to_train_is_warned_of_until_it_is_extended(folder):
    rig = Rig(folder)
    rig.finish()
    fork = rig.fork(changes={"optimizer": {"lr": 1e-5}})
    assert fork.view().warnings[0].startswith("Nothing is left to train")
    assert rig.fork(changes={"epochs": 4}).view().warnings == []
    fork.finish()
    assert fork.view().warnings[0].startswith("Nothing is left to train")
    fork.resume(epochs=4)
    assert fork.view().warnings == []


def test_an_id_that_was_forked_from_one_checkpoint_is_refused_for_another(folder):
    rig = Rig(folder, {"monitor": {"metric": "loss", "mode": "max"}}, Validated)
    rig.finish()

    def fork(which):
        return verbs.fork(rig.settings, rig.record, which, {}, "child", None)

    first = fork("best")
    assert fork("best") == fork(first.parent.checkpoint) == first
    with pytest.raises(ConflictError, match="another checkpoint"):
        fork("latest")
