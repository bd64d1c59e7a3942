"""Checkpoints are written while training goes on."""

import threading

from steptrain.errors import UnavailableError
from tests.support.rig import HookedStore, Rig, troubled

EVERY_SIXTH = {"checkpoint": {"every_batches": 6, "keep_last": 9}}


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
