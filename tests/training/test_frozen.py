"""What does not train is stored once: sharing, changes that must be noticed, lost chunks, and garbage collection."""

import contextlib
import json
import os
import time

import pytest
import safetensors.torch
import torch
from torch import nn

from steptrain.control.garbage import Collector
from steptrain.errors import DamagedError
from steptrain.runs import checkpoints
from steptrain.runs.checkpoints import Digest
from steptrain.steps.attempt import StepContext
from steptrain.steps.payloads import EstimateRequest
from steptrain.store import FolderStore
from steptrain.training import codec, frozen, state
from steptrain.training.recipes import memory
from steptrain.training.work.committer import Committer
from steptrain.uploads import chunks
from steptrain.views import runs
from tests.support.project_rig import finished
from tests.support.rig import HookedStore, Rig, Tiny, execute_cold, troubled
from tests.support.search_rig import SearchRig

CUT = {"step": {"epochs": 1}, "checkpoint": {"every_batches": 4, "keep_last": 20}}


class Backbone(Tiny):
    """1.3 MB that do not train, half of it tied, before a small head."""

    def build_model(self):
        first, second = nn.Linear(400, 400), nn.Linear(400, 400)
        body = nn.Sequential(nn.Linear(6, 400), first, nn.Tanh(), second, nn.BatchNorm1d(400), first)
        return nn.Sequential(body.requires_grad_(False), nn.Dropout(0.3), nn.Linear(400, 3))


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(frozen, "CHUNK_BYTES", 500_001)


@pytest.fixture
def unshared(tmp_path, monkeypatch):
    """The hashes of all checkpoints of a run that shares nothing."""

    def hashes_of(recipe, spec=CUT):
        with monkeypatch.context() as patch:
            patch.setattr(frozen, "MIN_BYTES", 2**40)
            rig = Rig(FolderStore(tmp_path / "unshared"), spec, recipe)
            rig.finish()
        assert not rig.settings.store.entries("frozen/")
        return hashes(rig)

    return hashes_of


def hashes(rig):
    return {each.batch: each.weights_sha256 for each in rig.checkpoints()}


def download(rig, which="latest"):
    details, data = runs.checkpoint_details(rig.run, rig.now, which), b""
    while len(data) < details.model.size:
        data += runs.model_piece(rig.run, details.id, len(data))
    assert Digest.of(data) == details.model
    assert state.weights_sha256(codec.decode(data)["weights"]) == details.weights_sha256
    return data


def recording(store, written):
    return HookedStore(store, lambda verb, key: key.startswith("frozen/") and written.append(key))


def paused(store, changes=CUT, base=Backbone):
    rig = Rig(store, changes, troubled({7: lambda *_: rig.pause()}, base))
    assert rig.drive() == {"status": "paused"}
    return rig


def test_checkpoints_forks_and_other_runs_share_one_copy_and_download_whole(folder, unshared, monkeypatch):
    monkeypatch.setattr(runs, "PIECE_BYTES", 300_000)
    written, rig = [], Rig(folder, CUT, Backbone)
    outcome = rig.finish(recording(folder, written))
    assert hashes(rig) == unshared(Backbone)
    assert max(entry.size for entry in folder.entries(f"{rig.run.prefix}payloads/")) < 20_000
    assert "weights.0.3.weight" in safetensors.torch.load(download(rig))
    assert json.loads(folder.read(rig.run.key(f"checkpoints/{rig.checkpoints()[0].id}")))["format"] == 2

    fork = rig.fork(rig.checkpoints()[3].id)
    rig.delete()
    assert fork.finish(recording(folder, written))[0].weights_sha256 == outcome[0].weights_sha256
    Rig(folder, {"optimizer": {"lr": 0.1}}, Backbone).finish(recording(folder, written))
    assert len(written) == len(folder.entries("frozen/")) == 3


def test_a_runs_state_serves_an_activity_outside_it_which_gives_a_whole_one(folder):
    rig = Rig(folder, {}, Backbone)
    result = rig.finish()[0]
    given = rig.calls[-1][1]["model_state"]
    assert (given["format"], given["inline"]) == (2, None)
    assert rig.deliver("EvaluateActivity", {"model_state": given})["weights_sha256"] == result.weights_sha256

    trained = rig.deliver("TrainActivity", {"model_state": given, "num_epochs": 1})
    assert trained["model_state"]["format"] == 1 and "frozen" not in trained["model_state"]
    weights = codec.decode(folder.read(trained["model_state"]["key"]))["weights"]
    assert state.weights_sha256(weights) == trained["weights_sha256"]


def once_through_data(recipe, model):
    if recipe.progress.batch == 6:
        model[0][3].bias.data[7] += 1


def in_every_batch(recipe, model):
    if recipe.progress.batch > 4:
        model[0][0].weight.data.mul_(0.99)


def unfreezing(recipe, model):
    if recipe.progress.batch == 6:
        model[0][0].requires_grad_(True)


@pytest.mark.parametrize("change", [once_through_data, in_every_batch, unfreezing])
def test_a_frozen_tensor_that_changes_is_saved_and_leaves_no_pile_of_chunks(folder, unshared, change):
    class Changing(Backbone):
        def after_update(self, model):
            change(self, model)

    rig = Rig(folder, CUT, Changing)
    with rig.staying_warm() if change is once_through_data else contextlib.nullcontext():
        rig.finish()
    assert hashes(rig) == unshared(Changing)
    download(rig)
    assert len(folder.entries("frozen/")) == 4


@pytest.mark.parametrize("batch", [4, 8], ids=["first checkpoint", "later"])
def test_a_change_while_the_checkpoint_is_written_does_not_get_into_it(folder, unshared, monkeypatch, batch):
    books_after = Committer._books_after

    def perturbing(self, rows, files, standing, ends_step):
        if standing.position.batch == batch:
            self._loop.learner.model[0][3].weight.data.neg_()
        return books_after(self, rows, files, standing, ends_step)

    class TrainedFirst(Backbone):
        def build_model(self):
            model = super().build_model()
            model[0][0].requires_grad_(True)
            return model

    expected = unshared(TrainedFirst)
    monkeypatch.setattr(Committer, "_books_after", perturbing)
    rig = Rig(folder, CUT, TrainedFirst)
    rig.finish()
    assert hashes(rig)[batch] == expected[batch] and hashes(rig)[15] != expected[15]
    download(rig, next(each.id for each in rig.checkpoints() if each.batch == batch))


@pytest.mark.parametrize("harm", [None, b"x"], ids=["missing", "damaged"])
def test_a_lost_chunk_is_named_and_written_again_and_no_batch_is_lost(folder, unshared, harm):
    rig = paused(folder)
    key = folder.entries("frozen/")[0].key
    folder.write(key, harm) if harm else folder.delete(key)
    for refused in (rig.fork, lambda: download(rig)):
        with pytest.raises(DamagedError, match=key):
            refused()
    rig.resume()
    assert rig.finish()[0].weights_sha256 == unshared(Backbone)[15]
    (warning,) = rig.view().warnings
    assert warning.startswith(key) and "written again" in warning
    assert rig.recipe.calls == 15


def test_a_chunk_that_is_damaged_under_a_step_is_written_again_before_the_run_ends(folder):
    def flip(*_):
        key = folder.entries("frozen/")[0].key
        folder.write(key, folder.read(key)[::-1])

    rig = Rig(folder, CUT, troubled({14: flip}, Backbone))
    rig.finish()
    assert "written again" in rig.view().warnings[0] and rig.recipe.calls == 15
    download(rig)


def test_a_lost_chunk_that_building_does_not_give_back_is_named(folder):
    class Elsewhere(Backbone):
        offset = 0

        def build_model(self):
            model = super().build_model()
            model[0][1].weight.add_(Elsewhere.offset)
            return model

    rig = paused(folder, {}, Elsewhere)
    key, Elsewhere.offset = f"frozen/{rig.newest().manifest.frozen.chunks[0]}", 1
    folder.delete(key)
    rig.resume()
    rig.finish()
    assert key in rig.view().warnings[0] and "from the beginning" in rig.view().warnings[0]


def collect(store):
    return Collector(store, 10**9, dry_run=False).clear_uploads()[0].chunks


def test_gc_removes_the_chunks_only_once_nothing_needs_them(folder, monkeypatch):
    rig = paused(folder)
    fork = rig.fork()
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 2 * chunks.HOLD_SECONDS)
    rig.delete()
    assert collect(folder) == 0
    download(fork)
    checkpoints.empty(fork.run, fork.newest().manifest)
    for name in checkpoints.stored_ids(fork.run)[1:]:
        checkpoints.delete(fork.run, name)
    assert collect(folder) == 3 and not folder.entries("frozen/")


@pytest.mark.parametrize("lost", ["last", "best"])
def test_gc_keeps_all_that_a_missing_manifest_leads_to(folder, monkeypatch, lost):
    best = {"monitor": {"metric": "train_loss", "mode": "max"}} if lost == "best" else {}
    rig = Rig(folder, {"checkpoint": {"keep_last": 1, "keep_best": len(best)}} | best, Backbone)
    rig.finish()
    assert len(rig.checkpoints()) == 1 + len(best)
    name = rig.checkpoints()[-1].id
    expected, manifest = download(rig, name), folder.read(key := rig.run.key(f"checkpoints/{name}"))
    folder.delete(key)
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 2 * chunks.HOLD_SECONDS)
    with contextlib.suppress(DamagedError):
        Collector(folder, 30 * 86400, dry_run=False).collect_run(rig.record)
    collect(folder)
    folder.write(key, manifest)
    assert download(rig, name) == expected


def test_gc_between_a_commits_chunks_and_its_manifest_leaves_the_chunks(folder):
    paused(folder).delete()
    folder.clear("holds/")
    for entry in folder.entries("frozen/"):
        os.utime(folder.root / entry.key, (0, 0))
    removed, rig = [], Rig(folder, {}, Backbone)
    rig.finish(HookedStore(folder, lambda _, key: "/checkpoints/" in key and removed.append(collect(folder))))
    assert set(removed) == {0} and not rig.view().warnings


def test_large_payloads_are_read_in_ranges_and_damage_in_any_is_found(folder, monkeypatch):
    class Large(Backbone):
        def build_model(self):
            return super().build_model().requires_grad_(True)

    monkeypatch.setattr(checkpoints, "_RANGE_BYTES", 400_003)
    rig = paused(folder, {"checkpoint": {"every_batches": 2, "keep_last": 4}}, Large)
    harms = [lambda data: data + b"x", lambda data: data[:800_006], lambda data: data[:20] + b"x" + data[21:]]
    for checkpoint, harm in zip(rig.checkpoints(), harms, strict=False):
        key = checkpoints.payload_key(rig.run, checkpoint.id, "optimizer")
        folder.write(key, harm(folder.read(key)))
    rig.resume()
    assert rig.finish() == Rig(folder, {}, Large).finish()
    for words in ("has more than its", "has 800,006 bytes", "does not match its SHA-256"):
        assert any(words in warning for warning in rig.view().warnings)


def test_a_tensor_that_was_hashed_or_restored_can_still_be_resized():
    tensor = codec.decode(codec.encode(torch.ones(3)))
    codec.weights_sha256({"a": tensor})
    assert tensor.resize_(100).shape == (100,)


def test_the_check_before_a_run_and_the_dry_run_count_only_what_is_trained(folder):
    def copies(model, moments, live=1):
        return (memory.needed_bytes(model, moments, live) - memory._PROCESS_BYTES) / model.weight.nbytes

    layer = nn.Linear(10, 10, bias=False)
    assert [copies(layer, each) for each in (2, 1, 0)] == [7, 5, 3]
    assert [copies(layer, 2, live) for live in (0, 2)] == [3, 11]  # on a GPU, and with two workers
    assert copies(layer.requires_grad_(False), 2) == 2

    rig = Rig(folder, {}, Backbone)
    rig.finish()
    spec = rig.record.spec.model_dump_json().encode()
    chunks.receive_chunk(folder, digest := Digest.of(spec).sha256, spec)
    estimate = execute_cold(StepContext(rig.settings), EstimateRequest(spec=digest), Backbone).estimate
    manifest = rig.newest().manifest
    assert estimate.frozen_bytes == manifest.frozen.size
    assert estimate.checkpoint_bytes == pytest.approx(manifest.model.size + manifest.optimizer.size, rel=0.05)


@pytest.mark.parametrize(
    ("optimizer", "fits"), [("adam", False), ({"name": "sgd", "momentum": 0.9}, False), ("sgd", True)]
)
def test_any_model_is_checked_against_the_memory_and_own_code_only_warned(folder, monkeypatch, optimizer, fits):
    monkeypatch.setattr(memory, "usable_memory_bytes", lambda: memory._PROCESS_BYTES + 4 * 58 * 4)
    own = finished(folder, "class Mine(Base): pass", {"optimizer": optimizer, "epochs": 1})  # it has 58 weights
    assert ("Use smaller layers" not in " ".join(own.warnings())) == fits
    rig = Rig(folder, {"optimizer": optimizer})
    rig.drive()
    assert "Use smaller layers" in rig.view().error.message


def test_a_searchs_trials_share_the_chunks_and_gc_leaves_them(folder, monkeypatch):
    class Validated(Backbone):
        def build_datasets(self):
            splits = super().build_datasets()
            return splits | {"validation": splits["test"]}

    space = {"optimizer.lr": {"type": "log", "minval": -3, "maxval": -1}}
    spec = {"batches": 3, "search": {"searcher": "random", "max_trials": 2, "space": space}}
    written, rig = [], SearchRig(folder, spec, Validated)
    best = rig.finish(recording(folder, written))[1]
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 2 * chunks.HOLD_SECONDS)
    assert (len(written), collect(folder)) == (3, 0)
    download(rig.trial(best.removeprefix("t")))
