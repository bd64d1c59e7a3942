"""Searches through the real orchestrators, steps and store."""

import itertools

import pytest
import torch

from steptrain.control import verbs as runs
from steptrain.errors import ConflictError, DataError, InputError, NotFoundError, UnavailableError
from steptrain.runs import catalog
from steptrain.search import trial_runs
from steptrain.search.board import _read_board
from steptrain.steps.attempt import StepContext
from tests.support.rig import HookedStore, Killed, Rig, Tiny, raising, troubled
from tests.support.search_rig import SearchRig

RATE = {"optimizer.lr": {"type": "log", "minval": -3, "maxval": -0.5}}
# Five batches to an epoch, so the rungs at 2 and 6 lie inside epochs.
ASHA = {"searcher": "adaptive_asha", "max_trials": 9, "divisor": 3, "max_concurrent_trials": 4, "space": RATE}


def asha(**changes):
    return {"batches": 18, "schedule": "cosine", "data": {"validation": 0.1}, "search": ASHA | changes}


def rates(*values, **changes):
    space = {"optimizer.lr": {"type": "categorical", "vals": list(values)}}
    return {"search": {"searcher": "grid", "space": space} | changes}


def test_a_trial_that_passes_its_rungs_ends_as_the_same_spec_does_by_itself(store):
    search = SearchRig(store, asha(), troubled({}))
    table, _, result = search.finish()
    assert {trial["batches"] for trial in table} == {2, 6, 18}
    assert search.recipe.calls == sum(trial["batches"] for trial in table)
    assert max(map(len, search.waves)) == 4

    best = min(table, key=lambda trial: trial["metric"])
    winner = search.trial(best["number"])
    alone = Rig(store, winner.now.spec.to_json()).finish()[0]
    assert search.now.result.best_trial == winner.record.id
    assert (result.weights_sha256, result.metrics) == (alone.weights_sha256, alone.metrics)


def test_only_the_winner_is_evaluated_on_the_test_data(folder):
    search = SearchRig(folder, asha())
    search.finish()
    evaluated = [payload["run"]["id"] for name, payload in search.calls if name == "EvaluateActivity"]
    assert evaluated == [search.now.result.best_trial]
    for trial in search.view().trials:
        metrics = search.trial(trial.number).view().result.metrics
        assert list(metrics) == ["test" if trial.id in evaluated else "validation"]
        assert trial.id in evaluated or metrics["validation"]["loss"] == trial.metric


@pytest.mark.parametrize(
    "spec", [asha(), {"epochs": 1, "search": {"searcher": "tpe", "max_trials": 14, "space": RATE}}]
)
@pytest.mark.slow
def test_neither_order_nor_crashes_change_the_outcome(folder, spec):
    writes = itertools.count()

    def die_now_and_then(_verb, key):
        if not key.endswith("heartbeat.json") and "/log/" not in key and next(writes) % 17 == 0:
            raise UnavailableError("the machine is gone")

    disturbed = SearchRig(folder, spec, troubled({call: raising(Killed()) for call in (2, 11, 30)}))
    disturbed.order = reversed
    assert disturbed.finish(HookedStore(folder, die_now_and_then)) == SearchRig(folder, spec).finish()
    assert len(disturbed.waits) > 5


@pytest.mark.slow
def test_a_chance_kill_fails_no_trial_even_where_the_spec_allows_no_failure(folder):
    killed = SearchRig(folder, asha() | {"limits": {"failures": 1}}, troubled({1: raising(Killed())}))
    assert killed.finish() == SearchRig(folder, asha()).finish()


def test_asha_says_when_it_can_stop_nothing(folder):
    search = SearchRig(folder, asha(max_trials=2))
    search.finish()
    assert "it stops no trial early" in search.view().warnings[0]


@pytest.mark.slow
def test_late_duplicates_of_every_activity_change_nothing(folder):
    class Echoing(SearchRig):
        def deliver(self, name, payload, store=None):
            reply = super().deliver(name, payload, store)
            super().deliver(*self.calls[len(self.calls) // 2])
            return reply

    assert Echoing(folder, asha()).finish() == SearchRig(folder, asha()).finish()


def paused(folder, spec=None):
    search = SearchRig(folder, spec or asha(), troubled({20: lambda *_: search.pause()}))
    assert search.drive() == {"status": "paused"}
    return search


def test_a_pause_covers_all_trials_and_repeats_nothing(folder):
    search = paused(folder)
    assert search.recipe.calls == 20
    assert {search.trial(trial.number).now.state for trial in search.view().trials} == {"paused", "completed"}
    with pytest.raises(InputError, match="seed: cannot change in a search"):
        search.resume({"seed": 1})
    search.resume()
    assert search.finish() == SearchRig(folder, asha()).finish()
    assert search.recipe.calls == search.view().progress.batches_done


@pytest.mark.slow
def test_a_damaged_board_is_decided_again(folder):
    search = paused(folder)
    for entry in folder.entries(f"{search.run.prefix}boards/"):
        folder.write(entry.key, b"{")
    _read_board.cache_clear()
    search.resume()
    assert search.finish() == SearchRig(folder, asha()).finish()


def test_a_cancel_covers_all_trials(folder):
    search = paused(folder)
    runs.cancel(search.settings, search.record)
    trial_runs.settle_trials(folder, search.record)
    assert {search.trial(trial.number).now.state for trial in search.view().trials} == {"cancelled", "completed"}
    with pytest.raises(ConflictError, match="The best so far is"):
        trial_runs.winner_of(folder, search.record)


def test_trials_begun_while_their_search_is_deleted_are_taken_back(folder):
    search = SearchRig(folder, asha())

    def delete_once(_verb, key):
        if key.startswith("ids/") and catalog.find(folder, search.record.id):
            search.delete()

    assert search.drive(HookedStore(folder, delete_once)) == {"status": "deleted"}
    assert folder.entries("runs/") == folder.entries("ids/") == []


@pytest.mark.slow
def test_the_compute_limit_is_for_all_trials_together(folder, monkeypatch):
    now = [0.0]

    monkeypatch.setattr("tests.support.rig.StepContext", lambda settings: StepContext(settings, lambda: now[0]))
    recipe = troubled({call: lambda *_: now.append(now.pop() + 1) for call in range(1, 200)})
    search = SearchRig(folder, asha() | {"limits": {"compute_hours": 30 / 3600}}, recipe)
    assert search.drive() == {"status": "paused"}
    assert 30 <= recipe.calls == search.view().progress.compute_seconds <= 34
    assert "compute limit" in search.view().warnings[0]
    with pytest.raises(ConflictError, match="compute limit"):
        search.resume()
    search.resume({"limits": {"compute_hours": 1}})
    assert search.finish() == SearchRig(folder, asha()).finish()


class Fussy(Tiny):
    """Its learning rate says how it fails."""

    def after_forward(self, model, loss):
        rate = self._recipe_context.spec.optimizer.lr
        return loss * torch.nan if rate == 0.1 else loss / (rate != 0.2 or int("no"))


def test_failed_trials_rank_last_and_do_not_end_the_search(folder):
    search = SearchRig(folder, rates(0.1, 0.2, 0.01), Fussy)
    table, winner, _ = search.finish()
    assert [trial["status"] for trial in table] == ["failed", "failed", "completed"]
    assert [trial["error"].split()[1] for trial in table[:2]] == ["diverged:", "in"]
    assert winner == "t3"


def test_values_that_do_not_go_together_fail_only_their_trial(folder):
    space = {"optimizer.momentum": {"type": "categorical", "vals": [0.9, 0]}}
    space["optimizer.nesterov"] = {"type": "categorical", "vals": [False, True]}
    table, *_ = SearchRig(folder, {"optimizer": "sgd", "search": {"searcher": "grid", "space": space}}).finish()
    assert [trial["status"] for trial in table] == ["completed"] * 3 + ["failed"]
    assert "nesterov: needs a momentum" in table[3]["error"]


def test_a_search_in_which_no_trial_gives_a_result_fails_with_the_cause(folder):
    search = SearchRig(folder, rates(0.2, 0.1), Fussy)
    search.drive()
    assert "no trial gave a result" in search.view().error.message
    assert "invalid literal" in search.view().error.traceback


def test_a_metric_that_is_not_reported_fails_the_search_before_any_training(folder):
    class Other(troubled({})):
        def metrics(self, model, batch):
            return {"f1": 0.5, "recall": 0.5}

    search = SearchRig(folder, asha(), Other)
    search.drive()
    assert "search.metric: loss is not reported. The trial reports f1, recall" in search.view().error.message
    assert (Other.calls, len(search.waves)) == (0, 1)


@pytest.mark.parametrize("fault", [DataError, ModuleNotFoundError])
@pytest.mark.slow
def test_a_fault_of_the_host_fails_the_search_and_not_its_trials(folder, fault):
    search = SearchRig(folder, asha())

    class Homeless(Tiny):
        def build_datasets(self):

            raise fault("it is not on this host")

    search.recipe = Homeless
    search.drive()
    assert "it is not on this host" in search.view().error.message
    search.recipe = Tiny
    search.resume()
    assert search.finish() == SearchRig(folder, asha()).finish()


@pytest.mark.slow
def test_retention_keeps_the_best_across_the_search(folder):
    search = SearchRig(folder, asha(keep_best=2))
    table, *_ = search.finish()
    order = [trial["number"] for trial in sorted(table, key=lambda trial: trial["metric"])]
    assert [bool(folder.entries(f"{search.trial(n).run.prefix}payloads/")) for n in order] == [True] * 2 + [False] * 7
    last = search.trial(order[-1])
    assert last.metrics("validation")
    assert last.checkpoints() == []
    with pytest.raises(NotFoundError, match=r"search\.keep_best"):
        last.fork()


@pytest.mark.slow
def test_a_fork_of_a_stopped_trial_trains_it_to_the_end(folder):
    search = SearchRig(folder, asha())
    stopped = search.trial(next(trial["number"] for trial in search.finish()[0] if trial["status"] == "stopped"))
    assert stopped.now.result.stopped_early
    forked, alone = stopped.fork().finish()[0], Rig(folder, stopped.now.spec.to_json()).finish()[0]
    assert forked.weights_sha256 == alone.weights_sha256


@pytest.mark.slow
def test_a_run_that_has_a_trials_id_is_left_alone(folder):
    other = Rig(folder, run_id="s-t2")
    search = SearchRig(folder, asha(), run_id="s")
    search.drive()
    assert "needs the id s-t2" in search.view().error.message
    other.delete()
    search.resume()
    assert search.finish() == SearchRig(folder, asha()).finish()
