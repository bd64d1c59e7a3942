"""Storage faults, damaged checkpoints, retention, and duplicate or late steps."""

import itertools
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from steptrain.control import verbs
from steptrain.control.garbage import Collector
from steptrain.errors import NewerFormatError, UnavailableError
from steptrain.runs import catalog, checkpoints, records
from steptrain.training.work.committer import Committer
from tests.support.rig import HookedStore, Killed, Rig, raising, troubled

CUT = {"step": {"epochs": 2}, "checkpoint": {"every_batches": 7, "keep_last": 1}}


def changes_made(store, spec):
    seen = []
    Rig(store, spec).finish(HookedStore(store, lambda verb, key: seen.append((verb, key))))
    return seen


@pytest.mark.slow
@pytest.mark.parametrize("fault", [UnavailableError("the disk is full"), Killed()], ids=["error", "death"])
def test_every_write_and_delete_of_a_run_can_fail(folder, fault):
    expected, changes = Rig(folder).finish(), changes_made(folder, CUT)
    assert {key.rpartition(".")[2] for _, key in changes if "." in key} == {"json", "model", "optimizer"}
    assert {verb for verb, _ in changes} == {"write", "create", "delete"}
    for doomed in range(len(changes)):
        countdown = iter(range(doomed, -999, -1))

        def hook(_verb, _key, countdown=countdown):
            if next(countdown) == 0:
                raise fault

        assert Rig(folder, CUT).finish(HookedStore(folder, hook)) == expected, changes[doomed]


@pytest.mark.parametrize("doomed", range(3))
def test_a_crash_while_creating_a_run_leaves_the_id_free(folder, doomed, monkeypatch):
    countdown = iter(range(doomed, -9, -1))
    with pytest.raises(Killed):
        Rig(HookedStore(folder, lambda *_: next(countdown) or raising(Killed())()), run_id="a")
    assert catalog.find(folder, "a") is None
    rig = Rig(folder, run_id="a")

    later = time.time() + 7200
    monkeypatch.setattr(time, "time", lambda: later)
    drafts = [entry for entry in catalog.index(folder) if catalog.listed(folder, entry) != rig.record]
    assert [catalog.listed(folder, entry) for entry in drafts] == [None] * bool(doomed)
    assert [Collector(folder, 0, dry_run=False).collect_unlisted(entry).drafts for entry in drafts] == [1] * bool(
        doomed
    )
    assert {entry.key.split("/")[1] for entry in folder.entries("runs/")} == {rig.record.nonce}


def test_a_store_that_stays_full_gives_a_clear_error_and_loses_nothing(folder):
    def full(verb, key):
        if verb != "delete" and "-b14-" in key and key.endswith("optimizer"):
            raise UnavailableError("No space left on device")

    rig = Rig(folder, CUT)
    rig.drive(HookedStore(folder, full))
    assert "No space left on device" in rig.failure
    assert len(folder.entries(f"{rig.run.prefix}payloads/")) == 2, "the half-written checkpoint takes up room"
    assert rig.finish() == Rig(folder).finish()


def flip(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


DAMAGE = {"truncated": lambda data: data[: len(data) // 2], "empty": lambda _: b"", "flipped": flip, "deleted": None}


def damage(rig, checkpoint_id, part, how):
    store, run = rig.settings.store, rig.run
    manifest = f"{run.prefix}checkpoints/{checkpoint_id}.json"
    key = manifest if part == "manifest" else checkpoints.payload_key(run, checkpoint_id, part)
    store.write(key, DAMAGE[how](store.read(key))) if DAMAGE[how] else store.delete(key)


def paused_at_batch_9(store, changes):
    rig = Rig(store, changes, troubled({9: lambda *_: rig.pause()}))
    assert rig.drive() == {"status": "paused"}
    return rig


# The checks lie above the store, so on blobs each part and each kind of damage comes up, but not each pair.
@pytest.mark.parametrize(
    ("store_settings", "part", "how"),
    [
        *itertools.product(["folder"], ["manifest", "model", "optimizer"], DAMAGE),
        pytest.param("blob", "manifest", "truncated", marks=pytest.mark.slow),
        pytest.param("blob", "model", "empty", marks=pytest.mark.slow),
        pytest.param("blob", "model", "flipped", marks=pytest.mark.slow),
        pytest.param("blob", "optimizer", "deleted", marks=pytest.mark.slow),
    ],
    indirect=["store_settings"],
)
def test_a_damaged_checkpoint_is_reported_and_the_one_before_is_used(store, folder, part, how):
    rig = paused_at_batch_9(store, {"checkpoint": {"every_batches": 4, "keep_last": 1}})
    newest, before, *_ = rig.checkpoints()
    damage(rig, newest.id, part, how)
    rig.resume()

    assert rig.finish() == Rig(folder).finish()
    (warning,) = rig.view().warnings
    assert warning.startswith(f"Checkpoint {newest.id} is ")
    assert warning.endswith(f"goes on from checkpoint {before.id}.")
    assert rig.recipe.calls == 16


def test_with_no_whole_checkpoint_the_run_starts_again(folder):
    rig = paused_at_batch_9(folder, {})
    damage(rig, rig.checkpoints()[0].id, "model", "flipped")
    rig.resume()
    assert rig.finish() == Rig(folder).finish()
    assert "goes on from the beginning" in rig.view().warnings[0]


def test_losing_the_checkpoint_at_which_settings_changed_is_said_to_change_the_weights(folder):
    rig = paused_at_batch_9(folder, {"checkpoint": {"every_batches": 4}})
    rig.resume({"optimizer": {"lr": 0.05}})
    damage(rig, rig.checkpoints()[0].id, "model", "flipped")
    rig.finish()
    assert "the weights will differ" in rig.view().warnings[1]


@pytest.mark.parametrize("resumed", [False, True])
def test_a_run_whose_last_transition_is_damaged_can_be_resumed(folder, resumed):
    rig = paused_at_batch_9(folder, {"step": {"batches": 10}})
    if resumed:
        rig.resume()
        rig.deliver("TrainActivity", rig.plan().train_payload())
    folder.write(folder.entries(f"{rig.run.prefix}transitions/")[-1].key, b"")
    assert (rig.view().status, rig.view().error.code) == ("failed", "damaged")
    rig.resume()
    assert rig.finish() == Rig(folder).finish()
    assert rig.recipe.calls == 15


def test_a_store_that_looks_empty_for_a_moment_is_not_cleared(folder):
    rig, blinking = Rig(folder, CUT), HookedStore(folder, lambda *_: None)
    listings = iter(range(999))
    blinking.entries = lambda prefix: (
        [] if "transitions" in prefix and next(listings) in (3, 4) else folder.entries(prefix)
    )
    rig.drive(blinking)
    assert rig.finish() == Rig(folder).finish()


def test_outages_with_progress_between_them_do_not_add_up(folder):
    rig = Rig(folder, {"step": {"batches": 1}, "limits": {"failures": 2}})
    deliver, calls = rig.deliver, iter(range(999))

    def every_other(name, payload, store):
        if name == "RetryActivity" or next(calls) % 2:
            raise Killed
        return deliver(name, payload, store)

    rig.deliver = every_other
    rig.drive()
    assert rig.view().progress.batches_done == 15


def test_a_fork_with_no_whole_checkpoint_fails_rather_than_start_again(folder):
    fork = paused_at_batch_9(folder, {}).fork()
    damage(fork, fork.checkpoints()[0].id, "model", "flipped")
    fork.drive()
    assert fork.view().error.code == "damaged"


def test_damage_between_the_last_step_and_the_evaluation_is_mended(folder):
    rig = Rig(folder, {"step": {"epochs": 2}, "checkpoint": {"inline_limit_bytes": 0}})
    deliver, pending = rig.deliver, [True]

    def sabotage(name, payload, store):
        if name == "EvaluateActivity" and pending and pending.pop():
            damage(rig, rig.checkpoints()[0].id, "model", "flipped")
        return deliver(name, payload, store)

    rig.deliver = sabotage
    assert rig.finish() == Rig(folder).finish()
    assert "is damaged" in rig.view().warnings[0]


def test_a_record_from_a_later_release_is_refused_and_left_alone(folder, monkeypatch):
    rig = paused_at_batch_9(folder, {})
    manifest = rig.newest().manifest
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints.Manifest, "stored_format", lambda _: records.FORMAT + 1)
        rig.run.write(f"checkpoints/{manifest.id}", manifest)
    with pytest.raises(NewerFormatError, match="Upgrade steptrain"):
        checkpoints.load_newest(rig.run, rig.now, print, print)
    assert json.loads(folder.read(f"{rig.run.prefix}checkpoints/{manifest.id}.json"))["format"] > records.FORMAT


def test_retention_keeps_the_last_and_the_best(store):
    policy = {"every_batches": 1, "keep_last": 2, "keep_best": 2}
    rig = Rig(store, {"epochs": 4, "checkpoint": policy, "monitor": {"metric": "train_loss", "mode": "max"}})
    rig.finish()
    best = sorted(rig.metrics("epoch"), key=lambda row: -row["loss"])[:2]
    expected = {20, 19, *(row["batch"] for row in best)}
    assert {kept.batch for kept in rig.checkpoints()} == expected
    assert len(expected) > 2
    assert len(store.entries(f"{rig.run.prefix}payloads/")) == 2 * len(expected)


def test_leftovers_go_once_they_have_outlived_the_longest_step(folder):
    rig = Rig(folder, function_timeout_seconds=600)
    payloads = folder.root / rig.run.prefix / "payloads"
    payloads.mkdir()
    for name, age in [("g1-b1-0000aaaa.model", 700), (".draft-00", 700), ("g1-b2-0000bbbb.model", 500)]:
        (payloads / name).write_bytes(b"x")
        os.utime(payloads / name, (time.time() - age,) * 2)
    rig.deliver("TrainActivity", rig.plan().train_payload())
    final = rig.checkpoints()[0].id
    assert {file.name for file in payloads.iterdir()} == {
        "g1-b2-0000bbbb.model",
        f"{final}.model",
        f"{final}.optimizer",
    }
    rig.finish()
    assert {file.name for file in payloads.iterdir()} == {f"{final}.model", f"{final}.optimizer"}


def test_every_call_delivered_twice_gives_the_same_answer_and_no_more_training(store, folder):
    recipe = troubled({})
    rig = Rig(store, {"step": {"batches": 4}}, recipe)
    deliver = rig.deliver

    def twice(*call):
        first, second = deliver(*call), deliver(*call)
        assert second == {key: first[key] for key in second}
        return second

    rig.deliver = twice
    assert rig.finish() == Rig(folder).finish()
    assert (recipe.calls, len(rig.view().steps)) == (15, 4)


def test_a_late_step_trains_nothing_and_replaces_nothing(folder):
    recipe = troubled({})
    rig = Rig(folder, {"step": {"epochs": 1}, "checkpoint": {"keep_last": 1}}, recipe)
    plan = rig.plan()
    late = plan.train_payload()
    plan.progress = rig.deliver("TrainActivity", late)["progress"]
    rig.deliver("TrainActivity", plan.train_payload())
    before = rig.checkpoints()

    assert rig.deliver("TrainActivity", late)["progress"]["batches_done"] == 10
    assert (recipe.calls, rig.checkpoints()) == (10, before)


def overtake(rig, meanwhile):
    """Run `meanwhile` while a step stands just before committing its first manifest."""
    pending = [meanwhile]

    def hook(verb, key):
        if verb == "write" and "/checkpoints/" in key and pending:
            with ThreadPoolExecutor(1) as other:
                other.submit(pending.pop()).result()

    # Real steps have a process each. These share torch's generator, so only one may train at a time.
    begin = Committer.begin
    with mock.patch.object(Committer, "begin", lambda self, *args, **how: begin(self, *args, **how) or self.wait()):
        return rig.deliver("TrainActivity", rig.plan().train_payload(), HookedStore(rig.settings.store, hook))


def test_a_step_that_is_overtaken_by_its_duplicate_is_harmless(store, folder):
    rig = Rig(store, CUT)
    overtake(rig, lambda: rig.deliver("TrainActivity", rig.plan().train_payload()))
    assert rig.view().progress.batches_done == 10
    assert rig.finish() == Rig(folder).finish()
    assert [step["batches"] for step in rig.view().steps] == [10, 5]


def test_what_an_older_generation_commits_late_is_ignored(store, folder, monkeypatch):
    monkeypatch.setattr("steptrain.runs.heartbeat.GRACE_SECONDS", 0)
    faster = {"optimizer": {"lr": 0.05}}
    rig = Rig(store, CUT)
    assert overtake(rig, lambda: rig.resume(faster))["result"] == {"status": "superseded"}
    assert (rig.checkpoints(), len(checkpoints.stored_ids(rig.run))) == ([], 1)
    assert rig.finish() == Rig(folder, faster).finish()
    assert len(checkpoints.stored_ids(rig.run)) == 1


def test_a_late_step_neither_revives_a_deleted_run_nor_reaches_its_namesake(store, folder):
    rig, successor = Rig(store, CUT, run_id="same"), []

    def replace_run():
        rig.delete()
        successor.append(Rig(store, {"seed": 1}, run_id="same"))

    assert overtake(rig, replace_run)["result"] == {"status": "deleted"}
    assert store.entries(f"runs/{rig.record.nonce}/") == []
    assert successor[0].checkpoints() == []
    assert successor[0].finish() == Rig(folder, {"seed": 1}).finish()


def test_a_cancelled_run_publishes_no_result(folder):
    rig = Rig(folder)
    plan = rig.plan()
    plan.model_state = rig.deliver("TrainActivity", plan.train_payload())["model_state"]

    def cancel_first(verb, key):
        if "/transitions/" in key:
            verbs.cancel(rig.settings, rig.record)

    reply = rig.deliver("EvaluateActivity", plan.evaluate_payload(), HookedStore(folder, cancel_first))
    assert (reply["result"], rig.view().result) == ({"status": "cancelled"}, None)
