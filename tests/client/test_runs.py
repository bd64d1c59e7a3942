"""The client against a real embedded host, which these tests share."""

import asyncio
import getpass

import pytest

import steptrain
from tests.support.desk import DOOMED, ENDLESS, QUICK, Desk, until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with Desk(tmp_path_factory.mktemp("client")) as desk, desk.seated():
        yield steptrain.Client()


def test_a_run_trains_inside_an_event_loop_and_has_its_records(client):
    async def notebook_cell():
        return client.start(QUICK).wait()

    run = asyncio.run(notebook_cell())
    assert (run.status, run.error, run.owner) == ("completed", None, getpass.getuser())
    assert run.result["accuracy"] > 0.7
    assert run.checkpoints()[0]["weights_sha256"] == run.result["weights_sha256"]
    assert [row["epoch"] for row in run.metrics() if row["kind"] == "epoch"] == [1]
    assert run.logs() and list(run.follow_logs())[: len(run.logs())] == run.logs()


def test_a_start_can_be_repeated_but_not_changed(client, tmp_path):
    (tmp_path / "spec.yaml").write_text("data: mnist-sample\nmodel: mlp\nepochs: 1\nresources: {threads: 1}")
    first = client.start(QUICK, id="twice")
    assert client.start(tmp_path / "spec.yaml", id="twice").created_at == first.created_at
    with pytest.raises(steptrain.ConflictError):
        client.start(QUICK | {"seed": 1}, id="twice")


def test_a_fork_and_an_extension_end_with_the_same_weights(client):
    run = client.start(QUICK).wait()
    fork = run.fork({"epochs": 2}).wait()
    assert fork.parent["id"] == run.id != fork.id
    assert run.extend(2).wait().result["total_epochs"] == 2
    assert run.result["weights_sha256"] == fork.result["weights_sha256"]


def test_a_run_can_be_paused_resumed_cancelled_and_deleted(client):
    run = client.start(ENDLESS)
    until(lambda: run.refresh().progress["batches_done"])
    with pytest.raises(TimeoutError, match="still running"):
        run.wait(timeout=0)
    assert run.pause().wait().status == "paused"
    assert run.resume({"name": "again"}).name == "again"
    assert run.cancel().wait().status == "cancelled"
    run.delete()
    with pytest.raises(steptrain.NotFoundError):
        run.refresh()


def test_a_failed_run_is_returned_with_its_error(client):
    run = client.start(DOOMED).wait()
    assert (run.status, run.result) == ("failed", None)
    assert "mnist-sample" in run.error["message"]


def test_a_refusal_by_the_host_names_the_field(client):
    with pytest.raises(steptrain.InputError) as refusal:
        client.start(QUICK).wait().extend(2, {"sede": 1})
    assert refusal.value.field == "sede"


def test_the_list_goes_through_every_page(client, monkeypatch):
    monkeypatch.setattr("steptrain.client.client._PAGE_SIZE", 2)
    newest_first = [client.start(QUICK).id for _ in range(5)][::-1]
    assert [run.id for run in client.list()][:5] == newest_first
    assert [run.id for run in client.list(limit=3)] == newest_first[:3]
