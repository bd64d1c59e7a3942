"""Searches on the embedded host, through HTTP, the client and the commands."""

import json
import random
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import yaml
from PIL import Image

import steptrain
from steptrain.store import FolderStore
from steptrain.training import codec
from tests.support.desk import Desk, posix_only, until
from tests.support.server import MANAGEMENT, SMALL, Server

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"
RATE = {"optimizer.lr": {"type": "log", "minval": -4, "maxval": -1}}
SEARCH = SMALL | {"batches": 90, "search": {"searcher": "adaptive_asha", "max_trials": 6, "space": RATE}}
ENDLESS = SMALL | {"epochs": 5000, "search": {"max_trials": 3, "space": RATE}}


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("host")) as running:
        yield running


def table(search):
    return [trial | {"id": None} for trial in search["trials"]], search["result"]["weights_sha256"]


def test_the_commands_plan_run_show_and_use_a_search(tmp_path):
    with Desk(tmp_path) as desk:
        spec = desk.spec(SEARCH)
        planned = desk.json("run", spec, "--dry-run")
        assert planned["plan"]["endings"] == [{"trials": 3, "length": 22}, {"trials": 3, "length": 90}]
        assert planned["search_seconds"] > 0

        printed, _ = desk.type("run", spec, "--id", "s")
        search = desk.json("show", "s")
        winner = search["result"]["best_trial"]
        assert printed.splitlines()[0].split() == ["TRIAL", "STATUS", "BATCHES", "LOSS", "optimizer.lr"]
        assert printed.splitlines()[1].startswith(f"{winner} ")
        assert [run["id"] for run in desk.json("list")] == ["s"]
        assert desk.json("show", winner)["search"] == "s"

        desk.type("export", "s", "-o", "best.safetensors")
        exported = safetensors.torch.load_file(tmp_path / "best.safetensors")
        assert codec.weights_sha256(exported) == search["result"]["weights_sha256"]
        Image.new("L", (28, 28)).save(tmp_path / "blank.png")
        assert desk.json("predict", "s", "blank.png")[0]["label"] in range(10)


def test_control_covers_all_trials(host):
    client = steptrain.Client(host.url, host.home.key())
    search = client.start(ENDLESS, id="endless")
    until(lambda: search.refresh().progress["batches_done"])

    def statuses():
        return {client.get(trial["id"]).status for trial in search.trials}

    assert (search.pause().status, statuses()) == ("paused", {"paused"})
    done = search.progress["batches_done"]
    with pytest.raises(steptrain.ConflictError, match="has no winner"):
        search.fork()
    for verb in ("resume", "cancel", "delete"):
        with pytest.raises(steptrain.ConflictError, match="it is a trial of the search endless"):
            getattr(client.get("endless-t1"), verb)()
    search.resume().pause().resume()
    until(lambda: search.refresh().progress["batches_done"] > done)

    assert (search.cancel().status, statuses()) == ("cancelled", {"cancelled"})
    search.delete()
    store = FolderStore(host.home.store)
    assert store.entries("runs/") == store.entries("ids/") == []
    assert host.json("GET", f"{MANAGEMENT}/instances") == []


def test_a_trial_whose_orchestration_is_terminated_goes_on(host):
    spec = SEARCH | {"batches": 1500}
    run_id = host.submit(spec)
    until(lambda: host.call("POST", f"{MANAGEMENT}/instances/{run_id}-t1/terminate").ok)
    assert table(host.await_end(run_id)) == table(host.await_end(host.submit(spec)))


def test_history_and_custom_status_do_not_grow_with_the_trials(host):
    spec = SMALL | {"batches": 1, "search": {"max_trials": 40, "max_concurrent_trials": 4, "space": RATE}}
    search = host.await_end(host.submit(spec))
    assert len(search["trials"]) == 40
    assert len(host.history(search["id"])) < 10
    assert len(json.dumps(host.orchestration(search["id"])["customStatus"])) < 100


@pytest.fixture
def determined(tmp_path, full_mnist_dir):
    """A host with all of MNIST, its client, and a copy of the example's config."""
    config = shutil.copytree(EXAMPLES / "determined", tmp_path / "project") / "adaptive.yaml"
    with Server(tmp_path / "host", {"STEPTRAIN_DATA_DIR": str(full_mnist_dir)}) as server:
        yield server, steptrain.Client(server.url, server.home.key()), config


@pytest.mark.preloaded("torchvision")
def test_determineds_search_runs_unedited_on_all_of_mnist(determined, tmp_path):
    _, client, config = determined
    search = client.start(config).wait(800)
    assert search.result["accuracy"] > 0.97, search.error
    assert len(search.trials) == 20
    assert {trial["hyperparameters"]["hidden_size"] for trial in search.trials} == {64, 128, 256}
    weights = safetensors.torch.load_file(search.export(tmp_path / "best.safetensors", checkpoint="best"))
    assert weights["3.bias"].shape == (10,)


@posix_only
@pytest.mark.preloaded("torchvision")
def test_determineds_search_survives_kills(determined):
    server, client, config = determined
    shorter = yaml.safe_load(config.read_text())
    shorter["searcher"] |= {"max_trials": 6, "max_length": {"batches": 400}}
    config.write_text(json.dumps(shorter))
    calm = client.start(config).wait(400)
    assert len({trial["batches"] for trial in calm.trials}) > 1, calm.error

    killed = client.start(config).id
    for batches in sorted(random.sample(range(calm.progress["batches_done"] // 2), 3)):
        server.await_run(killed, lambda run, batches=batches: run["progress"]["batches_done"] > batches)
        server.kill(steps=True)
        server.start()
    assert table(server.await_end(killed)) == table(calm.to_json())
