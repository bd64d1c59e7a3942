"""Data-parallel steps on real local workers. Starting them is what costs, so the tests are ordered to share them."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from torch import nn

from steptrain.control import verbs
from steptrain.errors import InputError, SettingError
from steptrain.executors.local.pool import ProcessExecutor
from steptrain.runs import heartbeat
from steptrain.runs.scores import Gallery
from steptrain.settings import Settings
from steptrain.spec import parse_spec
from steptrain.spec.schema import ResourcesSpec
from steptrain.steps import limits
from steptrain.steps.attempt import StepContext
from steptrain.steps.payloads import EstimateRequest, TrainRequest
from steptrain.store import FolderStore
from steptrain.training import codec, conditions, workers
from steptrain.training.samples.batches import Batching
from steptrain.training.workers import Place
from tests.support import team_recipes
from tests.support.desk import is_gone, posix_only, until
from tests.support.project_rig import on_two_workers
from tests.support.rig import Rig, Tiny, execute_cold
from tests.support.search_rig import SearchRig
from tests.support.shelf import Shelf
from tests.support.startup.forks import working_pid
from tests.support.team_rig import TeamRig, TeamSearchRig

SHORT = {"epochs": 2}
CUT = SHORT | {"step": {"batches": 4}}
# Each step does one batch, or one round of scoring.
SHREDDED = {"epochs": 1, "step": {"seconds": 1e-9}}
ENDLESS = {"epochs": 100_000, "step": {"epochs": None}}


@pytest.fixture(scope="module")
def executor():
    executor = ProcessExecutor()
    yield executor
    executor.shutdown()


@pytest.fixture(scope="module")
def team(tmp_path_factory, executor):
    path = tmp_path_factory.mktemp("store")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STEPTRAIN_STORE", str(path))
        patch.setenv("STEPTRAIN_ALLOW_CODE", "1")
        yield lambda *arguments, kind=TeamRig, **args: kind(FolderStore(path), executor, *arguments, **args)


def children(executor):
    return [child for process in [*executor._idle, *executor._busy] for child in process._children]


def alone(folder, recipe, spec):
    rig = Rig(folder, spec, getattr(team_recipes, recipe))
    rig.finish()
    return rig


def assert_agree(one, other):
    torch.testing.assert_close(one.weights(), other.weights(), rtol=0, atol=2e-6)
    for row, other_row in zip(one.metrics(), other.metrics(), strict=True):
        assert row["loss"] == pytest.approx(other_row["loss"], abs=1e-6)
        assert row["validation"] == pytest.approx(other_row["validation"], abs=1e-6)


@pytest.mark.slow
def test_resume_is_exact_with_three_workers_and_a_built_in_model(team):
    model = {"name": "mlp", "args": {"hidden": 64, "dropout": 0.2}}
    spec = SHORT | {"model": model, "data": {"source": "mnist-sample", "validation": 0.1}, "batch_size": 500}
    cut = team(3, None, spec | {"step": {"batches": 5}, "checkpoint": {"every_batches": 2}})
    assert cut.finish() == team(3, None, spec).finish()
    assert (cut.newest().manifest.conditions["workers"], cut.view().warnings) == (3, [])
    assert len(cut.view().steps) > 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "spec"),
    [("Noisy", {}), ("Noisy", {"precision": "fp16", "clip_norm": 1}), ("Pieces", {}), ("Remembering", {})],
)
def test_resume_is_exact_with_three_workers(team, recipe, spec):
    cut = team(3, recipe, CUT | spec)
    assert cut.finish() == team(3, recipe, SHORT | spec).finish()
    assert cut.view().warnings == []


@pytest.mark.slow
def test_scoring_is_shared_can_be_cut_and_counts_each_sample_once(team, folder):
    spec = {"batch_size": 4, "optimizer": {"name": "sgd", "lr": 1e-30}}  # so that all score the same weights
    cut, one = team(3, "Pictures", SHREDDED | spec), alone(folder, "Pictures", {"epochs": 1} | spec)
    assert cut.finish()[0].metrics == one.now.result.metrics
    assert [name for name, _ in cut.calls].count("EvaluateActivity") == 3  # nine batches
    assert cut.metrics()[-1]["validation"] == one.metrics()[-1]["validation"]
    assert cut.now.result.confusion_matrix == [row[:3] for row in one.now.result.confusion_matrix[:3]]
    assert sum(map(sum, cut.now.result.confusion_matrix)) == 130
    ours, theirs = (rig.run.read(Gallery, f"galleries/{rig.now.result.weights_sha256}") for rig in (cut, one))
    assert ours == theirs
    assert ours.images


@pytest.mark.slow
def test_validation_scores_the_leaders_buffers_wherever_it_is_cut(team):
    spec = {"epochs": 1, "batch_size": 4}
    assert team(3, "Noisy", SHREDDED | spec).finish() == team(3, "Noisy", spec).finish()


@pytest.mark.slow
def test_all_workers_give_up_channels_last_if_one_must(team):
    rig = team(3, "Picky", CUT)
    assert rig.finish() == team(3, "Picky", SHORT).finish()
    assert (codec.decode(rig.newest().model)["layout"], rig.waits) == ("plain", [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rank", "where", "kept"),
    [(2, "forward", 7), (0, "forward", 7), (1, "backward", 7), (0, "backward", 7), (1, "update", 8), (1, "scoring", 5)],
)
def test_an_exception_on_any_worker_gives_a_breakpoint_and_an_exact_retry(team, tmp_path, rank, where, kept):
    at = {} if where == "scoring" else {"batch": 8}
    rig = team(3, "Noisy", SHORT, rank=rank, where=where, what="raise", once=str(tmp_path / "once"), **at)
    assert rig.step()["status"] == "retry"
    assert (rig.newest().manifest.cause, rig.newest().manifest.standing.position.batch) == ("exception", kept)
    assert rig.finish() == team(3, "Noisy", SHORT).finish()


@pytest.mark.slow
@pytest.mark.parametrize(("where", "at", "tries"), [("forward", {"batch": 3}, 2), ("set-up", {}, 1)])
def test_another_workers_exception_and_prints_reach_the_run(team, where, at, tries):
    rig = team(3, "Noisy", SHORT, rank=2, where=where, what="raise", **at)
    rig.drive()
    error = rig.view().error
    assert (rig.now.state, [name for name, _ in rig.calls].count("TrainActivity")) == ("failed", tries)
    assert f"ValueError in {'batch 3' if at else where}: a bad sample (on worker 2)" in error.message
    assert error.traceback.splitlines()[1].startswith('  File "recipes.py"')
    assert f"[worker 2] trouble in {where}" in rig.log()


@pytest.mark.slow
def test_every_worker_returns_the_same_result(team, executor, monkeypatch):
    team(3, "Smooth", {"epochs": 1}).finish()
    (process,) = executor._idle
    replies, results = process._replies, []

    class Listening:
        get = replies.get

        def put(self, item):
            results.extend([item[1]["result"]] if "result" in item[1] else [])
            replies.put(item)

    monkeypatch.setattr(process, "_replies", Listening())
    for rig in (team(3, "Smooth", SHORT), team(3, "Noisy", SHORT, rank=1, where="forward", what="raise")):
        results.clear()
        result = rig.step()
        assert results == [result] * 3


@pytest.mark.slow
def test_weights_that_drift_apart_are_reported(team):
    rig = team(3, "Drifting", SHORT)
    rig.finish()
    assert "drifted apart" in rig.view().warnings[0]


@pytest.mark.slow
def test_parameters_that_are_added_while_training_are_reported(process_store, warm):
    source = """
        class Mine(Base):
            def on_epoch_end(self, model, metrics):
                model.append(nn.Linear(2, 2))
    """
    rig = on_two_workers(process_store, warm, source, {"epochs": 1})
    assert any("not averaged over the workers" in each for each in rig.warnings())


@pytest.mark.slow
def test_local_workers_listen_on_loopback_alone(team, executor):
    team(3, "Smooth", {"epochs": 1}).finish()
    workers = [psutil.Process(working_pid(child.pid)) for child in children(executor)]
    sockets = [each for worker in workers for each in worker.net_connections()]
    assert {each.laddr.ip for each in sockets} in ({"127.0.0.1"}, {"::1"})


def while_training(rig, act):
    with ThreadPoolExecutor(1) as pool:
        step = pool.submit(rig.step)
        try:
            until(lambda: step.done() or ((beat := heartbeat.read(rig.run)) and beat.standing.position.batch))
        finally:
            act()
        return step.result()


@pytest.mark.slow
def test_a_pause_gives_a_breakpoint(team):
    rig = team(3, "Noisy", ENDLESS)
    assert while_training(rig, lambda: verbs.pause(rig.settings, rig.record, "pause"))["status"] == "stopped"
    assert rig.newest().manifest.cause == "pause"


@pytest.mark.slow
@posix_only
def test_a_signal_to_one_worker_gives_a_breakpoint_and_fewer_workers_can_go_on(team, folder, executor):
    team(3, "Smooth", {"epochs": 1}).finish()
    before = children(executor)
    rig = team(3, "Noisy", SHORT, rank=2, where="forward", batch=2, what="SIGTERM")
    assert rig.step()["error"]["code"] == "interrupted"
    assert rig.newest().manifest.cause == "sigterm"
    until(lambda: all(is_gone(child.pid) for child in before))

    verbs.pause(rig.settings, rig.record, "pause")
    rig.resume({"resources": {"workers": 2}})
    assert rig.finish()[0].total_epochs == 2
    assert "workers from 3 to 2" in " ".join(rig.view().warnings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "spec"),
    [
        ("Smooth", {}),
        ("Smooth", {"batch_size": 7, "micro_batch_size": 3, "clip_norm": 0.1, "optimizer": "sgd"}),
        ("Smooth", {"batch_size": 12, "optimizer": {"name": "sgd", "lr": 0.1}, "monitor": {"every_batches": 3}}),
        ("Pieces", {}),
    ],
)
def test_one_and_two_workers_agree_within_rounding(team, folder, recipe, spec):
    two = team(2, recipe, CUT | spec)
    two.finish()
    assert_agree(two, alone(folder, recipe, SHORT | spec))


@pytest.mark.slow
def test_a_searchs_trials_may_have_workers(team, folder):
    space = {"optimizer.lr": {"type": "log", "minval": -3, "maxval": -1}}
    spec = {"epochs": 2, "search": {"searcher": "adaptive_asha", "max_trials": 2, "divisor": 2, "space": space}}
    two, one = team(2, "Smooth", spec, kind=TeamSearchRig), SearchRig(folder, spec, team_recipes.Smooth)
    for trial, expected in zip(two.finish()[0], one.finish()[0], strict=True):
        assert (trial["batches"], trial["metric"]) == (expected["batches"], pytest.approx(expected["metric"], abs=1e-5))
    assert two.trial(1).newest().manifest.conditions["workers"] == 2


@pytest.mark.slow
def test_two_workers_go_on_correctly_from_one(team, folder):
    rig = team(2, "Smooth", {"epochs": 1})
    one = Rig(rig.settings.store, {"epochs": 1}, team_recipes.Smooth)
    one.finish()
    rig.record, uploaded = one.record, rig.now.spec.model_dump(mode="json", include={"code", "recipe", "resources"})
    rig.resume(uploaded, epochs=2)
    rig.finish()
    assert_agree(rig, alone(folder, "Smooth", SHORT))
    assert "workers from 1 to 2" in " ".join(rig.view().warnings)


@pytest.mark.slow
@posix_only
@pytest.mark.parametrize(("what", "told"), [("SIGKILL", "worker 1 was killed by SIGKILL"), ("hang", "no progress")])
def test_a_worker_that_dies_or_hangs_costs_a_retry_and_leaves_no_process(team, executor, tmp_path, what, told):
    expected, before = team(2, "Noisy", SHORT).finish(), children(executor)
    spec = SHORT | {"checkpoint": {"every_batches": 2}, "limits": {"stall_seconds": 3 if what == "hang" else 300}}
    rig = team(2, "Noisy", spec, rank=1, where="backward", batch=8, what=what, once=str(tmp_path / "once"))
    result = rig.step()
    assert result["status"] == "retry"
    assert told in result["error"]["message"]
    until(lambda: all(is_gone(child.pid) for child in before))
    assert rig.newest().manifest.standing.position.batch >= 4
    if what != "hang":  # the next test starts new workers anyway
        assert rig.finish() == expected


@pytest.mark.slow
def test_workers_whose_parent_is_gone_commit_a_breakpoint_and_exit(team, executor):
    rig, orphans = team(2, "Noisy", ENDLESS), []

    def close_the_pipes():
        orphans.extend(children(executor))
        for child in orphans:
            child.stdin.close()

    while_training(rig, close_the_pipes)
    assert (rig.newest().manifest.cause, len(orphans)) == ("parent_died", 2)
    until(lambda: all(is_gone(child.pid) for child in orphans))


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_resume_is_exact_on_two_gpus(team, precision):
    spec = {"resources": {"device": "cuda", "gpus": 2}, "precision": precision}
    cut = team(2, "Noisy", CUT | spec)
    assert cut.finish() == team(2, "Noisy", SHORT | spec).finish()
    assert cut.newest().manifest.conditions["device"] == torch.cuda.get_device_name()


@pytest.mark.parametrize(
    ("samples", "no_singles", "sizes"),
    [(8, False, [3, 3, 2]), (2, False, [1, 1, 0]), (5, True, [3, 2, 0]), (3, True, [3, 0, 0])],
)
def test_a_batch_is_shared_whole_and_batch_norm_gets_no_single_sample(samples, no_singles, sizes):
    shares = [Batching(8, no_singles=no_singles).share(torch.arange(samples), rank, 3) for rank in range(3)]
    assert ([*map(len, shares)], torch.cat(shares).tolist()) == (sizes, [*range(samples)])


@pytest.mark.parametrize(
    ("resources", "earlier", "threads"),
    [
        ({}, None, 6),
        ({"executor": "ray"}, None, 1),
        ({}, {"threads": 3, "workers": 4}, 3),
        ({}, {"threads": 8, "workers": 1}, 6),
        ({"threads": 2}, {"threads": 3, "workers": 4}, 2),
    ],
)
def test_a_nodes_cores_are_divided_and_kept_while_the_workers_stay(monkeypatch, resources, earlier, threads):
    monkeypatch.setattr(conditions, "usable_cores", lambda: 12)
    assert conditions.thread_count(ResourcesSpec(**resources), earlier, Place(size=4, local_size=2)) == threads


@pytest.mark.parametrize(
    ("methods", "remedy"),
    [
        ({"train_batch": lambda *_: 0.0}, "Define loss instead"),
        ({"build_model": lambda _: nn.LazyLinear(3)}, "Give its sizes"),
        ({"build_model": lambda _: nn.Embedding(3, 3, sparse=True)}, "sparse=False"),
    ],
)
def test_what_cannot_be_shared_is_refused_before_training(folder, methods, remedy):
    rig = Rig(folder, {"resources": {"workers": 2}}, type("Odd", (Tiny,), methods))
    rig.drive()
    assert rig.view().error.message.startswith("resources.workers: ")
    assert (remedy in rig.view().error.message, rig.checkpoints()) == (True, [])


def test_a_determined_trial_is_refused_workers_before_it_is_a_run(folder):
    spec = parse_spec({"resources": {"workers": 2}}).model_copy(update={"determined": object()})
    with pytest.raises(InputError, match=r"resources\.workers: a Determined trial"):
        limits.check_allowed(spec, Settings(folder, None))


def test_a_dry_run_of_a_spec_for_a_cluster_says_what_it_has_measured(folder):
    spec = Shelf(folder).put(b'{"epochs": 1, "resources": {"executor": "ray", "gpus": 64}}')
    found = execute_cold(StepContext(Settings(folder, None)), EstimateRequest(spec=spec), Tiny).estimate
    assert "will train on ray" in found.warnings[0]
    assert "will have 64" in found.warnings[1]


def test_more_gpus_than_exist_fail_the_run_at_once(folder):
    rig = Rig(folder, {"resources": {"device": "auto", "gpus": torch.cuda.device_count() + 1}})
    rig.drive()
    assert (rig.view().error.message.partition(":")[0], rig.waits) == ("resources.gpus", [])


def test_more_workers_than_fit_in_memory_are_not_started(monkeypatch):
    monkeypatch.setattr("steptrain.executors.local.pool.usable_memory_bytes", lambda: 10**8)
    with pytest.raises(InputError, match=r"resources\.workers.*2 workers do not fit"):
        ProcessExecutor().run(TrainRequest(num_epochs=1), None, slots=1, stall_seconds=1, workers=2)


def test_the_activities_outside_a_run_refuse_workers(folder):
    result = Rig(folder).deliver("TrainActivity", {"num_epochs": 1, "spec": {"resources": {"workers": 2}}})
    assert "outside a run" in result["error"]["message"]


def test_joining_from_the_environment_names_what_is_wrong(monkeypatch):
    for name in ("WORLD_SIZE", "MASTER_ADDR"):
        monkeypatch.delenv(name, raising=False)
    assert workers.join_from_environment(ResourcesSpec()) == 0
    with pytest.raises(SettingError, match="WORLD_SIZE is 1"):
        workers.join_from_environment(ResourcesSpec(workers=2))
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    with pytest.raises(SettingError, match="MASTER_ADDR is not set"):
        workers.join_from_environment(ResourcesSpec(workers=2))
