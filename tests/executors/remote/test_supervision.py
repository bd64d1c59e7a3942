"""The contract that Ray and Azure ML share."""

import itertools
import sys

import pytest

from steptrain.control import verbs
from steptrain.errors import ForbiddenError, InputError, SettingError, UnavailableError
from steptrain.executors import dispatch
from steptrain.executors.remote import supervision
from steptrain.search.trial_runs import settle_trials
from steptrain.spec import parse_spec
from steptrain.steps import generations, tickets
from steptrain.steps.payloads import StepResult, TrainRequest
from steptrain.steps.plan import Plan
from steptrain.store import open_store
from tests.support.azurite import KEY
from tests.support.remote.remote_rig import RemoteRig, RemoteSearchRig, Service
from tests.support.rig import Killed, Rig, raising, troubled
from tests.support.search_rig import SearchRig


@pytest.fixture
def service(monkeypatch):
    return Service(monkeypatch)


@pytest.fixture
def expected(folder):
    return Rig(folder).finish()


def in_turn(service, *acts):
    """One act at each timer, and then jobs run as usual."""
    script = itertools.chain(acts, itertools.repeat(service.run_all))
    service.on_timer = lambda: next(script)()


def later(service, seconds):
    return lambda: setattr(service, "skew", service.skew + seconds)


def test_a_run_is_one_long_job_that_also_evaluates_and_no_activity_waits_for_it(store, service, expected):
    rig = RemoteRig(store, service)
    in_turn(service, lambda: None, later(service, 200), later(service, 2000))
    assert rig.finish() == expected
    assert len(service.jobs) == 1
    assert rig.waits == [1, 1, 20, 30]
    assert (service.stopped, tickets.open_tickets(rig.run)) == ([], [])
    assert f"Job {next(iter(service.jobs))} is submitted" in rig.log()


def test_steps_and_a_long_evaluation_take_a_job_each(folder, service, expected):
    rig = RemoteRig(folder, service, {"step": {"seconds": 1e-9}})
    assert rig.finish() == expected
    assert [name.rpartition("-")[2] for name in service.jobs] == ["train"] * 15 + ["evaluate"] * 2


def test_a_request_that_is_delivered_again_has_the_same_job_and_the_same_answer(folder, service):
    rig = RemoteRig(folder, service, {"step": {"epochs": 1}})
    payload = rig.plan().train_payload()
    assert [rig.deliver("TrainActivity", payload)["status"] for _ in range(2)] == ["waiting"] * 2
    service.run_all()
    first, second = (rig.deliver("TrainActivity", payload) for _ in range(2))
    assert (first["status"], first["job"], len(service.jobs)) == ("continue", 1, 1)
    assert first == second


def test_an_orchestration_that_replaces_a_lost_one_stops_its_job(folder, service, expected):
    rig = RemoteRig(folder, service)
    rig.deliver("TrainActivity", rig.plan().train_payload())
    assert rig.finish() == expected
    assert service.stopped == list(service.jobs)[:1]


def test_a_job_that_dies_is_retried_from_the_newest_checkpoint_and_its_output_is_logged(folder, service, expected):
    def die(*_):
        print("out of memory at https://store/?sv=1&sig=c2VjcmV0", file=sys.stderr)
        raise Killed

    service.recipe = troubled({8: die})
    rig = RemoteRig(folder, service, {"checkpoint": {"every_batches": 3}})
    assert rig.finish() == expected
    assert (len(service.jobs), service.recipe.calls) == (2, 15 + 2)
    assert "out of memory at https://store/?sv=1&sig=***" in rig.log()


def test_a_cluster_that_has_forgotten_the_job_gets_a_new_one(folder, service, expected):
    rig = RemoteRig(folder, service)
    in_turn(service, service.states.clear, lambda: None)
    assert rig.finish() == expected
    assert len(service.jobs) == 2
    assert "has lost job" in rig.log()


def test_a_short_outage_of_the_service_is_no_failure(folder, service, expected):
    rig = RemoteRig(folder, service)
    down, up = (lambda fault=fault: setattr(service, "fault", fault) for fault in (UnavailableError("429"), None))
    in_turn(service, down, later(service, 100), up, later(service, 100), down, later(service, 100), up)
    assert rig.finish() == expected
    assert "RetryActivity" not in dict(rig.calls)


def test_a_service_that_stays_away_fails_the_run_and_it_resumes_on_another_executor(folder, service, expected):
    rig = RemoteRig(folder, service, {"limits": {"failures": 2}})
    in_turn(service, lambda: setattr(service, "fault", UnavailableError("no route")), later(service, 200), lambda: None)
    rig.drive()
    assert "2 attempts in a row failed without progress. The last: no route" in rig.failure
    rig.resume({"resources": {"executor": "process"}})
    assert rig.now.spec.step == parse_spec({}).step
    assert rig.finish() == expected


def test_a_token_that_is_withdrawn_fails_the_run_at_once(folder, service):
    rig = RemoteRig(folder, service)
    in_turn(service, lambda: setattr(service, "fault", SettingError("the token is refused")))
    rig.drive()
    assert (rig.now.state, rig.now.error.code) == ("failed", "bad_setting")


def test_a_job_that_stays_in_the_queue_is_stopped_at_its_deadline(folder, service):
    rig = RemoteRig(folder, service, {"limits": {"queue_seconds": 600}})
    service.on_timer = later(service, 250)
    rig.drive()
    assert (rig.now.error.code, len(rig.waits), service.live) == ("queue_timeout", 3, [])
    assert "limits.queue_seconds" in rig.now.error.message


def test_a_job_that_falls_silent_is_stopped_and_retried(folder, service, expected):
    rig = RemoteRig(folder, service)
    service.recipe = troubled({3: raising(Killed())})
    in_turn(service, lambda: service.run(service.live[0]), later(service, 500), lambda: None)
    assert rig.finish() == expected
    assert service.stopped == list(service.jobs)[:1]
    assert "no sign of life" in rig.log()


def test_a_job_that_lingers_after_its_work_is_stopped(folder, service, expected):
    rig = RemoteRig(folder, service)
    in_turn(service, lambda: service.run(service.live[0]), later(service, 60), later(service, 70))
    assert rig.finish() == expected
    assert (len(service.stopped), len(rig.waits)) == (1, 3)


def test_a_pause_stops_a_queued_job_and_a_resume_submits_another(folder, service, expected):
    rig = RemoteRig(folder, service)
    in_turn(service, lambda: verbs.pause(rig.settings, rig.record, "pause"))
    assert rig.drive() == {"status": "paused"}
    assert service.stopped == list(service.jobs)
    rig.resume()
    assert rig.finish() == expected


def test_a_job_that_starts_after_its_run_was_cancelled_or_deleted_trains_nothing(folder, service):
    service.recipe = troubled({})
    cancelled, deleted = RemoteRig(folder, service), RemoteRig(folder, service)
    for rig in (cancelled, deleted):
        rig.deliver("TrainActivity", rig.plan().train_payload())
    prefix = deleted.run.prefix
    verbs.cancel(cancelled.settings, cancelled.record)
    deleted.delete()
    service.run_all()
    assert (service.recipe.calls, folder.entries(prefix)) == (0, [])


def test_workers_that_do_not_see_the_folder_fail_the_run_by_name(folder, service, tmp_path):
    rig = RemoteRig(folder, service)
    service.on_timer = lambda: service.run_all(STEPTRAIN_STORE=str(tmp_path / "another machine"))
    rig.drive()
    assert (rig.now.error.message.partition(":")[0], len(service.jobs)) == ("STEPTRAIN_STORE", 1)


def test_an_exception_that_repeats_fails_the_run_with_its_traceback(folder, service):
    service.recipe = troubled(dict.fromkeys((3, 4), raising(ValueError("no such colour"))))
    rig = RemoteRig(folder, service)
    rig.drive()
    assert ("no such colour" in rig.now.error.traceback, len(service.jobs)) == (True, 2)


@pytest.mark.slow
def test_a_job_gets_a_signature_for_one_container_and_only_the_secrets_of_its_run(blob_settings, service):
    secrets = {"WANTED": "one", "OTHER": "two"}
    rig = RemoteRig(open_store(blob_settings), service, {"secrets": ["WANTED"]}, secrets=secrets)
    rig.finish()
    (job,) = service.jobs.values()
    assert (job.environment["WANTED"], "OTHER" in job.environment) == ("one", False)
    assert KEY not in str(job.environment)
    assert "sig=" not in rig.log() + str(rig.calls) + repr(job)
    elsewhere = open_store({**job.environment, "STEPTRAIN_STORE": "blob:another"})
    with pytest.raises(UnavailableError):
        elsewhere.write("key", b"")
    assert job.timeout_seconds == supervision.timeout_seconds(rig.now.spec) > 3600


def test_a_search_spreads_its_trials_over_jobs_and_can_move_to_another_executor(folder, service):
    space = {"optimizer.lr": {"type": "log", "minval": -3, "maxval": -0.5}}
    search = {"searcher": "adaptive_asha", "max_trials": 4, "divisor": 2, "space": space}
    changes = {"epochs": 4, "data": {"validation": 0.1}, "search": search}
    rig = RemoteSearchRig(folder, service, changes)

    def pause():
        verbs.pause(rig.settings, rig.record, "pause")
        settle_trials(folder, rig.record)

    in_turn(service, *[service.run_all] * 4, pause)
    assert rig.drive() == {"status": "paused"}
    rig.resume({"resources": {"executor": "process"}})
    assert rig.finish() == SearchRig(folder, changes).finish()
    assert (len(service.jobs), service.live) == (5, [])


def test_a_trial_that_queues_behind_its_own_search_meets_no_deadline(folder, service):
    space = {"optimizer.lr": {"type": "categorical", "vals": [0.1, 0.01]}}
    rig = RemoteSearchRig(
        folder, service, {"data": {"validation": 0.1}, "search": {"searcher": "grid", "space": space}}
    )
    wave = rig.deliver("SearchActivity", {"run": {"id": rig.record.id, "nonce": rig.record.nonce, "generation": 1}})[
        "wave"
    ]
    first, second = (Plan.from_json(plan).train_payload() for plan in wave)
    for payload in (first, second):
        rig.deliver("TrainActivity", payload)
    service.run(service.live[0])
    service.skew = 4000
    assert rig.deliver("TrainActivity", second) == {"status": "waiting", "poll_seconds": 1, "job": 1}
    assert rig.deliver("TrainActivity", second | {"job": 1})["status"] == "waiting"
    service.skew = 8000
    assert rig.deliver("TrainActivity", second | {"job": 1})["error"]["code"] == "queue_timeout"


def test_a_run_that_is_deleted_during_its_submit_leaves_no_job_and_no_file(folder, service, monkeypatch):
    rig, submit = RemoteRig(folder, service), service.submit
    monkeypatch.setattr(service, "submit", lambda job: rig.delete() or submit(job))
    assert rig.drive() == {"status": "deleted"}
    assert (len(service.stopped), folder.entries("runs/")) == (1, [])


def test_a_host_that_runs_no_uploaded_code_has_no_requirements_installed(folder, service):
    with pytest.raises(ForbiddenError, match=r"requirements: .* STEPTRAIN_ALLOW_CODE"):
        RemoteRig(folder, service, {"requirements": ["anything"]})


def test_a_run_that_is_cancelled_during_its_submit_leaves_no_job(folder, service, monkeypatch):
    rig, submit = RemoteRig(folder, service), service.submit

    def overtaken(job):
        """As the route does it, which also ends the orchestration. So no later call looks at the job."""
        verbs.cancel(rig.settings, rig.record)
        supervision.stop_jobs(rig.settings, rig.run)
        submit(job)

    monkeypatch.setattr(service, "submit", overtaken)
    reply = rig.deliver("TrainActivity", rig.plan().train_payload())
    assert (service.live, tickets.open_tickets(rig.run)) == ([], [])
    assert reply["result"] == {"status": "cancelled"}


@pytest.mark.parametrize("fault", [None, UnavailableError("no route")])
def test_a_queued_run_that_moves_to_local_processes_gives_its_job_up(folder, service, monkeypatch, fault):
    rig = RemoteRig(folder, service)
    rig.deliver("TrainActivity", rig.plan().train_payload())
    rig.resume({"resources": {"executor": "process"}})
    service.fault = fault
    monkeypatch.setattr(dispatch, "current_settings", lambda: rig.settings)
    monkeypatch.setattr(dispatch._executor, "run", lambda *_, **__: StepResult(status="continue"))
    assert dispatch.dispatch(TrainRequest.model_validate(rig.plan().train_payload()))["status"] == "continue"
    assert service.stopped == ([] if fault else list(service.jobs))
    assert tickets.open_tickets(rig.run) == []  # so no later step waits for a service that is gone


def test_a_job_on_a_service_that_is_gone_keeps_no_later_one_from_being_stopped(folder, service):
    rig = RemoteRig(folder, service)
    earlier = tickets.Ticket(key="g1-0-train", executor="azureml", request={}, created_at=0, timeout_seconds=1)
    tickets.write(rig.run, earlier)
    rig.deliver("TrainActivity", rig.plan().train_payload())
    supervision.stop_jobs(rig.settings, rig.run)
    assert (len(service.stopped), service.live) == (1, [])


@pytest.mark.parametrize("key", ["gpus", "nodes"])
def test_a_search_that_would_move_to_fewer_workers_is_refused_by_that_name(key):
    search = {"searcher": "grid", "space": {"optimizer.lr": {"type": "categorical", "vals": [0.1, 0.01]}}}
    spec = parse_spec({"resources": {"executor": "ray", key: 2}, "search": search})
    with pytest.raises(InputError, match=r"^resources: cannot change in a search"):
        generations.changed_spec(spec, {"resources": {"executor": "process", key: None}})
