"""Real signals, real outages and a full disk, against real processes."""

import signal

import pytest

from tests.support import chaos
from tests.support.desk import is_gone, posix_only, until
from tests.support.server import SMALL, Server

pytestmark = [pytest.mark.slow, posix_only]

ENDLESS = SMALL | {"epochs": 100_000, "step": {"epochs": None}, "checkpoint": {"keep_last": 9}}


def end_like_an_undisturbed_run(server, run_id):
    epochs = server.control(run_id, "pause")["progress"]["epoch"] + 2
    server.control(run_id, "resume", {"spec": {"epochs": epochs}})
    assert server.outcome(run_id) == server.outcome(server.submit(SMALL | {"epochs": epochs}))


def await_breakpoint(server, run_id, cause):
    found = until(lambda: [kept for kept in server.records(run_id, "checkpoints") if kept["cause"] == cause])
    assert found[0]["kind"] == "breakpoint"
    server.await_training(run_id, found[0]["batch"])


@pytest.mark.parametrize(
    "store_settings", [pytest.param("folder", marks=pytest.mark.real_processes), "blob"], indirect=True
)
def test_random_kills_change_nothing(tmp_path, store_settings):
    with Server(tmp_path, store_settings) as server:
        report = chaos.wreak(server, kills=6, seed=1 + ("AzureWebJobsStorage" in store_settings))
    assert report.kills == {"step": 2, "host": 2, "both": 2}
    assert (report.lost, report.differing) == ([], [])


def test_signals_a_dead_parent_and_a_hang_are_survived_under_another_thread_setting(tmp_path):
    spec = ENDLESS | {"limits": {"stall_seconds": 3}, "resources": {"threads": None, "device": "cpu"}}
    with Server(tmp_path, {"OMP_NUM_THREADS": "1"}) as server:
        run_id = server.submit(spec)
        server.await_training(run_id)
        server.step_processes()[0].terminate()
        await_breakpoint(server, run_id, "sigterm")

        (orphan,) = server.step_processes()
        server.kill(steps=False)
        until(lambda: is_gone(orphan.pid))
        server.environ["OMP_NUM_THREADS"] = "3"
        server.start()
        await_breakpoint(server, run_id, "parent_died")

        (hung,) = server.step_processes()
        hung.send_signal(signal.SIGSTOP)
        until(lambda: "no progress for 3 s" in server.log(run_id))
        until(lambda: is_gone(hung.pid))

        epochs = server.control(run_id, "pause")["progress"]["epoch"] + 2
        server.control(run_id, "resume", {"spec": {"epochs": epochs, "limits": {"stall_seconds": 300}}})
        assert server.await_end(run_id)["warnings"] == []
        assert server.outcome(run_id) == server.outcome(server.submit(spec | {"epochs": epochs}))


def test_steps_fit_a_short_function_timeout_and_runs_take_turns(tmp_path):
    environ = {
        "AzureFunctionsJobHost__functionTimeout": "00:00:05",
        "AzureFunctionsJobHost__extensions__durableTask__maxConcurrentActivityFunctions": "1",
    }
    with Server(tmp_path, environ) as server:
        server.await_end(server.submit(SMALL | {"epochs": 1}))  # importing torch may itself take that long
        long = server.submit(ENDLESS)
        server.await_training(long)
        server.await_end(server.submit(SMALL | {"epochs": 1}))
        assert server.show(long)["steps"]
        assert "An attempt failed" not in server.log(long)


def test_azurite_can_go_away_and_come_back(tmp_path, own_azurite):
    environ = {"STEPTRAIN_STORE": "blob:outage", "AzureWebJobsStorage": own_azurite.connection_string}
    with Server(tmp_path, environ) as server:
        run_id = server.submit(ENDLESS | {"checkpoint": {"every_seconds": 0.5}})
        before = server.await_training(run_id, 200)["progress"]["batches_done"]
        own_azurite.stop()
        problem = until(lambda: server.orchestration(run_id)["customStatus"].get("retrying"))
        assert "outage" in problem
        assert server.json("GET", f"/api/runs/{run_id}", status=503)["error"]["code"] == "unavailable"

        own_azurite.start()
        server.await_training(run_id, before)
        end_like_an_undisturbed_run(server, run_id)


def test_a_full_disk_fails_the_run_clearly_and_it_resumes_once_there_is_room(tmp_path, small_disk):
    with Server(tmp_path, {"STEPTRAIN_STORE": str(small_disk / "store")}) as server:
        run_id = server.submit(
            ENDLESS | {"checkpoint": {"every_seconds": 0.3, "keep_last": 1}, "limits": {"failures": 2}}
        )
        until(lambda: server.records(run_id, "checkpoints"))
        with (small_disk / "ballast").open("wb", buffering=0) as ballast:

            def gave_up():
                with pytest.raises(OSError, match="No space"):
                    while True:
                        ballast.write(bytes(4096))
                return server.orchestration(run_id)["runtimeStatus"] == "Failed"

            until(gave_up)
            shown = server.show(run_id)
        assert (shown["status"], shown["progress"]["batches_done"] > 0) == ("failed", True)
        assert "No space left on device" in shown["error"]["message"]

        (small_disk / "ballast").unlink()
        server.control(run_id, "resume")
        end_like_an_undisturbed_run(server, run_id)
