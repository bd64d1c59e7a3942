"""Faults of the store, the host and the machine never choose a search's winner."""

import errno

import pytest

from steptrain.errors import UnavailableError
from steptrain.executors.dispatch import dispatch
from steptrain.runs import checkpoints
from steptrain.runs.lifecycle import Failure, Leg
from steptrain.search.blame import blame_for
from steptrain.spec.validation import parse
from steptrain.steps.payloads import TrainRequest
from tests.support.rig import HookedStore, Killed, Rig, Tiny
from tests.support.search_rig import SearchRig
from tests.support.shelf import Shelf

# The second trial wins by far.
SPEC = {
    "epochs": 2,
    "limits": {"failures": 6},
    "data": {"validation": 0.3},
    "search": {"searcher": "grid", "space": {"optimizer.lr": {"type": "categorical", "vals": [1e-7, 0.05]}}},
}


@pytest.fixture
def undisturbed(folder):
    outcome = SearchRig(folder, SPEC).finish()
    assert outcome[1] == "t2"
    return outcome


def unlucky(fault):
    class Unlucky(Tiny):
        active = True

        def after_forward(self, model, loss):
            if Unlucky.active and self._recipe_context.spec.optimizer.lr == 0.05:
                raise fault
            return loss

    return Unlucky


@pytest.mark.parametrize(("attempts", "resumes"), [(8, 0), (30, 1)])
def test_an_outage_longer_than_a_trials_retries_ends_with_the_undisturbed_winner(
    folder, undisturbed, attempts, resumes
):
    search = SearchRig(folder, SPEC)

    def refuse(_verb, key):
        tried = sum(name == "TrainActivity" and payload["run"]["id"].endswith("-t2") for name, payload in search.calls)
        if 0 < tried <= attempts and search.calls[-1][0] != "SearchActivity":
            raise UnavailableError("the store answered 503")

    for _ in range(resumes):
        search.drive(HookedStore(folder, refuse))
        assert (search.now.state, "503" in search.now.error.message) == ("failed", True)
        search.resume()
    assert search.finish(HookedStore(folder, refuse)) == undisturbed
    assert "Starting again after an outage" in search.log()


@pytest.mark.parametrize(
    "fault",
    [
        Killed(),
        MemoryError(),
        OSError(errno.ENOSPC, "No space left on device"),
        RuntimeError("DataLoader worker (pid 77) is killed by signal: Killed. "),
        RuntimeError("CUDA error: uncorrectable ECC error encountered"),
    ],
)
def test_a_fault_of_the_machine_fails_the_search_and_a_resume_finds_the_undisturbed_winner(folder, undisturbed, fault):
    search = SearchRig(folder, SPEC, unlucky(fault))
    search.drive()
    assert search.now.state == "failed"
    assert search.now.error.message.startswith(f"trial {search.record.id}-t2: ")
    search.recipe.active = False
    search.resume()
    assert search.finish() == undisturbed


@pytest.mark.parametrize("fault", [Killed(), MemoryError()])
def test_a_trial_that_is_too_large_loses_after_a_resume_and_with_a_warning(folder, fault):
    search = SearchRig(folder, SPEC, unlucky(fault))
    search.drive()
    assert "If it fails again, it ranks last" in search.now.error.message
    search.resume()
    table, winner, _ = search.finish()
    assert ([trial["status"] for trial in table], winner) == (["completed", "failed"], "t1")
    assert any("-t2 ranks last" in warning for warning in search.view().warnings)


def test_an_oserror_that_comes_from_a_trials_own_values_fails_only_that_trial_with_a_warning(folder):
    search = SearchRig(folder, SPEC, unlucky(OSError("no-such-model is not a valid model identifier")))
    assert search.finish()[1] == "t1"
    assert any(warning.startswith("1 of 2 trials failed") for warning in search.view().warnings)


def test_one_crash_among_outages_is_not_held_against_a_trial(folder):
    search, codes = SearchRig(folder, SPEC), ["crashed", *["unavailable"] * 5]
    deliver = search.deliver

    def failing(name, payload, store=None):
        if codes and name == "TrainActivity" and payload["run"]["id"].endswith("-t2"):
            return {"status": "retry", "error": {"code": codes.pop(), "message": "scripted"}}
        return deliver(name, payload, store)

    search.deliver = failing
    search.drive()
    assert (search.now.state, codes) == ("failed", [])
    search.resume()
    assert search.finish()[1] == "t2"


@pytest.mark.parametrize("content", [None, b"", b'{"format": 1, "sha'])
def test_a_lost_rung_report_is_made_again(folder, undisturbed, content):
    search = SearchRig(folder, SPEC)

    def stop_before_deciding(_verb, key):
        if key.endswith("boards/00000002.json"):
            raise UnavailableError("the store answered 503")

    search.drive(HookedStore(folder, stop_before_deciding))
    trial = search.trial(2).run
    before, key = checkpoints.stored_ids(trial), trial.key("rungs/00")
    assert folder.read(key)
    folder.delete(key) if content is None else folder.write(key, content)
    assert search.finish() == undisturbed
    assert checkpoints.stored_ids(trial) == before


CRASHING = """
import os, signal
from tests.support.rig import Tiny


class Crashing(Tiny):
    def after_forward(self, model, loss):
        END
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("end", "blame"), [("os._exit(3)", "trial"), ("os.kill(os.getpid(), signal.SIGKILL)", "unclear")]
)
def test_a_process_that_ends_itself_is_the_trials_fault_and_one_that_is_killed_need_not_be(process_store, end, blame):
    code = Shelf(process_store).bundle({"crashing.py": CRASHING.replace("END", end).encode()})
    rig = Rig(process_store, {"recipe": "crashing.py:Crashing", "code": code}, allow_code=True)
    reply = dispatch(parse(TrainRequest, rig.plan().train_payload(), "the payload"))
    leg = Leg(rung=0, length=None, metric="loss", search_generation=1)
    failed = rig.now.then("failed", error=Failure(code="gave_up", message=""), cause=reply["error"]["code"], leg=leg)
    assert (reply["status"], blame_for(failed)) == ("retry", blame)
