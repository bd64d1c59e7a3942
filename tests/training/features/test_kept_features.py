"""Runs that compute their frozen layers once."""

import pytest
import torch

from steptrain import Recipe
from steptrain.control.garbage import Collector
from steptrain.executors.local.pool import ProcessExecutor
from steptrain.runs import heartbeat
from steptrain.spec import merge, parse_spec
from steptrain.steps.attempt import StepContext
from steptrain.steps.payloads import EstimateRequest
from steptrain.store import FolderStore
from steptrain.training import conditions, state
from steptrain.training.features import choice, kept
from steptrain.training.features.cut import CutModel
from steptrain.training.loop import Loop
from steptrain.training.recipes import networks
from steptrain.training.runtime import Runtime
from steptrain.uploads.chunks import chunk_key
from tests.support import photos
from tests.support.desk import until
from tests.support.rig import HookedStore, Killed, Rig, execute_cold
from tests.support.search_rig import SearchRig
from tests.support.shelf import Shelf
from tests.support.team_rig import TeamRig

MODEL = {"name": "cnn", "args": {"channels": [3, 4], "hidden": [6]}, "freeze": "features"}
# Of two samples each: 18 for training, in three blocks, and 2 for validation.
BATCHES = 20


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    return photos.Packed(photos.fill(tmp_path_factory.mktemp("photos"), {"cats": 20, "dogs": 20}))


@pytest.fixture
def spec_in(packed):
    def upload(store, changes=None, packed=packed):
        source = packed.manifest.put(packed._put)
        for digest, data in packed.chunks.items():
            store.write(chunk_key(digest), data)
        return merge({"model": MODEL, "data": {"source": source}}, changes or {})

    return upload


@pytest.fixture
def start(folder, spec_in):
    return lambda changes=None, store=folder, kind=Cold: kind(store, spec_in(store, changes), Recipe)


class Cold(Rig):
    def deliver(self, *arguments):
        kept._last_set.clear()
        return super().deliver(*arguments)


class Computed(list):
    """The size of each batch of features that has been computed. `then` is called after each."""

    then = staticmethod(lambda: None)


@pytest.fixture(autouse=True)
def computed(monkeypatch):
    monkeypatch.setattr(choice, "_MAX_BATCH_SIZE", 2)
    monkeypatch.setattr(kept, "_last_set", {})
    sizes, fill = Computed(), kept.Features._provide

    def counting(features, table, batch):
        before = features.batches_computed
        fill(features, table, batch)
        if features.batches_computed > before:
            sizes.append(len(table.rows([batch])))
            sizes.then()

    monkeypatch.setattr(kept.Features, "_provide", counting)
    return sizes


def environment(rig):
    return heartbeat.read(rig.run).environment


def blocks(store):
    return [entry.key for entry in store.entries("features/") if "/blocks/" in entry.key]


@pytest.mark.parametrize("changes", [{}, {"micro_batch_size": 3, "data": {"balance": True}, "precision": "bf16"}])
def test_each_sample_is_computed_once_and_trains_as_without_features(start, computed, monkeypatch, changes):
    changes = changes | {"optimizer": {"name": "sgd", "lr": 0.1}}
    rig = start(changes | {"step": {"batches": 4}})
    assert rig.finish() == start(changes).finish()
    assert computed == [2] * BATCHES
    assert rig.log().count("The frozen layers up to features are computed once") == 1
    assert (environment(rig)["features"], rig.view().exactness.status) == ("kept", "verified")

    monkeypatch.setattr(choice, "MAX_BYTES", 100)
    plain = start(changes)
    plain.finish()
    assert "the limit is" in plain.log()
    rounding = 1e-2 if "precision" in changes else 1e-6
    torch.testing.assert_close(rig.weights(), plain.weights(), rtol=0, atol=rounding)
    assert rig.metrics()[-1]["validation"] == pytest.approx(plain.metrics()[-1]["validation"], abs=rounding)


def test_the_trials_of_a_search_never_run_the_frozen_layers_again(start, computed, monkeypatch):
    proofs, find = [], CutModel.find
    monkeypatch.setattr(choice, "_last_proof", {})
    monkeypatch.setattr(CutModel, "find", lambda *arguments: proofs.append(1) or find(*arguments))
    space = {"batch_size": {"type": "categorical", "vals": [4, 8, 16]}}
    start({"epochs": 1, "search": {"searcher": "grid", "space": space}}, kind=SearchRig).finish()
    assert (len(computed), len(proofs)) == (BATCHES, 1)


@pytest.mark.parametrize("changes", [{"seed": 1}, {"precision": "bf16"}, {"data": {"normalize": True}}])
def test_features_of_other_weights_or_samples_are_not_used(start, computed, changes):
    start({"epochs": 1}, kind=Rig).finish()
    start({"epochs": 1} | changes, kind=Rig).finish()
    assert len(computed) == 2 * BATCHES


def test_features_of_other_photos_are_not_used(start, computed, folder, spec_in, tmp_path):
    others = photos.Packed(photos.fill(tmp_path / "others", {"cats": 20, "dogs": 20}, first_seed=100))
    start({"epochs": 1}).finish()
    Rig(folder, spec_in(folder, {"epochs": 1}, others), Recipe).finish()
    assert len(computed) == 2 * BATCHES


def test_features_of_a_built_in_model_that_was_edited_are_not_used(start, computed, monkeypatch, tmp_path):
    start({"epochs": 1}).finish()
    source = (networks.app_root() / "models/cnn.py").read_text()
    (tmp_path / "models").mkdir()
    (tmp_path / "models/cnn.py").write_text(source.replace("nn.ReLU", "nn.Tanh"))
    monkeypatch.setattr(networks, "app_root", lambda: tmp_path)
    monkeypatch.setattr(networks, "_built_in", networks._built_in.__wrapped__)
    start({"epochs": 1}).finish()
    assert len(computed) == 2 * BATCHES


def test_warm_steps_give_the_same_result_as_cold_ones(start, computed, tmp_path):
    spec = {"step": {"batches": 3}, "epochs": 2}
    warm = start(spec, kind=Rig)
    with warm.staying_warm():
        outcome = warm.finish()
    assert outcome == start(spec, FolderStore(tmp_path / "other")).finish()
    assert ("still in memory" in warm.log(), len(computed)) == (True, 2 * BATCHES)


def test_the_status_shows_how_far_the_features_are(start, computed):
    rig, shares = start(), []
    computed.then = lambda: len(computed) == 5 and shares.append(until(lambda: rig.view().progress.features_done))
    rig.finish()
    assert shares[0] <= 5 / BATCHES and rig.view().progress.features_done is None


def test_a_pause_a_late_step_and_a_kill_keep_what_was_computed(start, computed, tmp_path):
    expected = start(store=FolderStore(tmp_path / "other")).finish()
    computed.clear()
    rig = start({"step": {"seconds": 1e-9}})
    computed.then = lambda: len(computed) == 3 and rig.pause()
    rig.drive()
    assert (rig.now.state, len(computed), rig.checkpoints()) == ("paused", 3, [])
    rig.resume({"step": {"seconds": None}})

    def kill():
        if len(computed) == BATCHES - 1:
            raise Killed

    computed.then = kill
    assert rig.finish() == expected
    assert BATCHES < len(computed) <= BATCHES + 8


@pytest.mark.parametrize("saves", [True, False])
def test_kills_add_up_only_while_no_more_features_are_stored(start, computed, saves):
    def kill():
        if not saves or len(computed) % 9 == 0:  # so each attempt finishes a block
            raise Killed

    rig, computed.then = start({"limits": {"failures": 2}}), kill
    rig.drive()
    assert rig.now.state == "completed" if saves else "2 attempts in a row failed without progress" in rig.failure


def test_a_damaged_or_misplaced_block_is_computed_again(start, computed, folder):
    expected = start().finish()
    first, second, third, _ = blocks(folder)
    folder.write(first, folder.read(first)[:-1] + b"?")
    folder.write(third, folder.read(second))
    assert start().finish() == start().finish() == expected
    assert len(computed) == BATCHES + 16


def test_a_resume_on_another_cpu_uses_the_runs_features_and_never_mixes_the_two(start, computed, folder, monkeypatch):
    rig = start({"epochs": 1})
    rig.finish()
    lost, *others = blocks(folder)
    folder.delete(lost)
    monkeypatch.setattr("steptrain.training.devices.cpu_model", lambda: "another")
    written = []
    rig.resume(epochs=2)
    rig.finish(HookedStore(folder, lambda _, key: "/blocks/" in key and written.append(key)))
    assert len(computed) == BATCHES + 8
    assert len(written) == 1
    assert written[0] not in (lost, *others)


def test_a_fork_chooses_again_from_its_own_spec_and_weights(start, computed):
    rig = start({"epochs": 1})
    rig.finish()
    augmented = rig.fork("latest", {"epochs": 2, "data": {"augment": "flip"}})
    augmented.finish()
    assert augmented.log().count("no features kept: data.augment") == 1
    assert environment(augmented)["features"] == "not kept"
    thawed = rig.fork("latest", {"epochs": 2, "model": {"freeze": []}})
    thawed.finish()
    assert not torch.equal(thawed.weights()["features.0.weight"], rig.weights()["features.0.weight"])
    assert ("features" in environment(thawed), len(computed)) == (False, BATCHES)
    thawed.fork("latest", {"epochs": 3, "model": {"freeze": "features"}}).finish()
    assert len(computed) == 2 * BATCHES


@pytest.mark.parametrize("cause", ["began in a release", "began without"])
def test_a_run_that_began_without_features_stays_so(start, computed, monkeypatch, cause):
    rig, establish = start({"epochs": 1, "resources": {"threads": None}}), conditions.establish
    with monkeypatch.context() as patch:
        if cause == "began without":
            patch.setattr(choice, "MAX_BYTES", 0)
        else:
            patch.setattr(conditions, "establish", lambda spec, earlier, *rest: establish(spec, earlier or {}, *rest))
        rig.finish()
    rig.resume(epochs=2)
    rig.finish()
    assert (computed, cause in rig.log()) == ([], True)

    model, training = state.read_checkpoint(rig.run, rig.newest())
    followers_spec = parse_spec(conditions.for_followers(rig.now.spec, model.conditions))
    assert Loop(Runtime(StepContext(rig.settings)), followers_spec, model, training).learner.features is None


def test_features_computed_as_they_are_needed_give_the_same_weights(start):
    """As in `verify`, and outside a run."""
    rig = start()
    rig.finish()
    kept._last_set.clear()
    loop = Loop(Runtime(StepContext(rig.settings)), rig.now.spec)
    while not loop.finished:
        loop.advance()
    assert loop.capture().weights_sha256(rig.settings.store) == rig.now.result.weights_sha256


def test_a_dry_run_computes_a_few_and_leaves_none_behind(start, computed, folder, tmp_path):
    rig = start(kind=Rig)
    request = EstimateRequest(spec=Shelf(folder).put(rig.now.spec.model_dump_json().encode()))
    result = execute_cold(StepContext(rig.settings), request, Recipe)
    assert (result.status, len(computed), folder.entries("features/")) == ("done", 3, [])
    assert rig.finish() == start(store=FolderStore(tmp_path / "other")).finish()

    augmented = start({"data": {"augment": "flip"}}).now.spec
    request = EstimateRequest(spec=Shelf(folder).put(augmented.model_dump_json().encode()))
    warnings = execute_cold(StepContext(rig.settings), request, Recipe).estimate.warnings
    assert "no features kept: data.augment" in " ".join(warnings)
    assert kept._last_set == {}


def test_gc_removes_features_once_no_run_can_train_on_them(start, computed, folder):
    rig = start()
    computed.then = lambda: len(computed) == BATCHES and rig.pause()
    rig.drive()
    collector = Collector(folder, 30 * 86400, dry_run=False)
    assert (collector.clear_features()[0].leftovers, len(blocks(folder))) == (0, 4)
    rig.resume()
    rig.finish()
    assert collector.clear_features()[0].freed_bytes > 0
    assert folder.entries("features/") == []


@pytest.mark.slow
def test_two_workers_resume_exactly_with_stored_features_or_new_ones(tmp_path, monkeypatch, spec_in):
    store, executor = FolderStore(tmp_path / "team"), ProcessExecutor()
    monkeypatch.setenv("STEPTRAIN_STORE", str(tmp_path / "team"))
    spec = spec_in(store, {"batch_size": 18, "epochs": 2})
    try:
        cut = TeamRig(store, executor, 2, None, spec | {"step": {"seconds": 1e-9}})
        outcome = cut.finish()
        assert blocks(store)
        store.clear("features/")
        executor.shutdown()
        executor = ProcessExecutor()
        assert outcome == TeamRig(store, executor, 2, None, spec).finish()
    finally:
        executor.shutdown()
    assert cut.view().exactness.status != "broken"


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("freeze", ["backbone", ["conv1", "bn1", "layer[123]"]])
def test_resume_is_exact_on_a_gpu(folder, spec_in, tmp_path, precision, freeze):
    other = FolderStore(tmp_path / "other")
    spec = spec_in(folder, {"precision": precision, "resources": {"device": "auto"}})
    spec["model"] = {"name": "resnet18", "freeze": freeze}
    spec_in(other)
    rig = Cold(folder, spec | {"step": {"batches": 4}}, Recipe)
    assert rig.finish() == Cold(other, spec, Recipe).finish()
    assert environment(rig)["features"] == "kept"
