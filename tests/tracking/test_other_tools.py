"""A real host is killed and started again. Then MLflow, TensorBoard and a CSV reader read what the run wrote."""

import csv
import importlib.util
import io
import subprocess
import sys

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import steptrain
from steptrain.errors import InputError, SettingError
from steptrain.tracking.curves import metrics_csv
from tests.support.desk import DOOMED, Desk, until
from tests.support.rig import Rig, Tiny
from tests.support.server import SMALL, Server
from tests.support.tracked import expected_curves

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory, mlflow_url):
    with Server(tmp_path_factory.mktemp("tracked"), {"MLFLOW_TRACKING_URI": mlflow_url}) as server:
        yield server


@pytest.fixture(scope="module")
def survivor(server, mlflow):
    """It is killed with points sent. It cannot end before that, since it gets its true length only afterwards."""
    data = {"source": "mnist-sample", "validation": 0.1}
    spec = SMALL | {"data": data, "epochs": 5000, "tracking": "mlflow", "checkpoint": {"every_batches": 70}}
    server.submit(spec, "survivor")
    until(lambda: any(run.data.metrics for run in mlflow.runs("survivor")), 200)
    server.kill(steps=True)
    server.start()
    epoch = server.control("survivor", "pause")["progress"]["epoch"]
    server.control("survivor", "resume", {"spec": {"epochs": epoch + 3}})
    server.await_end("survivor")
    return steptrain.Client(server.url).get("survivor")


def curves_of(run):
    return expected_curves(run.metrics(), (run.progress["batches_done"], run.result["metrics"]["test"]))


def read_events(folder):
    reader = EventAccumulator(str(folder), size_guidance={"scalars": 0}, purge_orphaned_data=False).Reload()
    return {tag: [(event.step, event.value) for event in reader.Scalars(tag)] for tag in reader.Tags()["scalars"]}


def read_table(data):
    return list(csv.DictReader(io.StringIO(data.decode("utf-8-sig"), newline="")))


def test_mlflow_reads_back_a_killed_and_resumed_run(survivor, mlflow):
    until(lambda: mlflow.run("survivor").info.status == "FINISHED")
    assert mlflow.curves("survivor") == curves_of(survivor)
    assert survivor.track()["mlflow_run_id"] == mlflow.run("survivor").info.run_id


def test_tensorboard_reads_back_a_killed_and_resumed_run(survivor, tmp_path):
    for _ in range(2):
        assert survivor.export(tmp_path / "logs", format="tensorboard") == tmp_path / "logs"
    single = {name: [(x, float(np.float32(y))) for x, y in curve] for name, curve in curves_of(survivor).items()}
    assert read_events(tmp_path / "logs") == single


def test_the_command_and_the_route_give_the_same_table(survivor, server, tmp_path):
    with Desk(tmp_path) as desk:
        exported = desk.json("export", "survivor", "-o", "out/metrics.csv", STEPTRAIN_HOST=server.url)
        assert "MLflow's run" in desk.type("track", "survivor", STEPTRAIN_HOST=server.url)[0]
    file, response = desk.folder / "out" / "metrics.csv", server.call("GET", "/api/runs/survivor/metrics.csv")
    assert exported == {"run": "survivor", "format": "csv", "files": [str(file)]}
    assert (response.content, response.headers["Content-Type"].partition(";")[0]) == (file.read_bytes(), "text/csv")
    *rows, result = read_table(response.content)
    assert [(row["kind"], int(row["batch"]), float(row["loss"])) for row in rows] == [
        (row["kind"], row["batch"], row["loss"]) for row in survivor.metrics()
    ]
    assert float(rows[-1]["validation/loss"]) == survivor.metrics()[-1]["validation"]["loss"]
    assert (result["kind"], float(result["test/accuracy"])) == ("result", survivor.result["accuracy"])


def test_exporting_imports_neither_torch_nor_mlflow(survivor, server, tmp_path):
    script = (
        "import sys, steptrain, steptrain.executors.dispatch; run = steptrain.Client(sys.argv[1]).get('survivor');"
        "run.export('a.csv'); run.export('b', format='tensorboard'); print({'torch', 'mlflow'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, server.url], cwd=tmp_path).strip() == b"set()"


def test_a_search_exports_every_trial(survivor, server, tmp_path):
    search = {"searcher": "grid", "space": {"optimizer.lr": {"type": "categorical", "vals": [0.01, 0.001]}}}
    run = steptrain.Client(server.url).start(SMALL | {"epochs": 1, "search": search}).wait(400)
    rows = read_table(run.export(tmp_path / "all.csv").read_bytes())
    run.export(tmp_path, format="tensorboard")
    assert len(run.trials) == 2
    for trial in run.trials:
        (row,) = [row for row in rows if (row["trial"], row["kind"]) == (str(trial["number"]), "epoch")]
        assert float(row["validation/loss"]) == trial["metric"]
        assert read_events(tmp_path / trial["id"])["validation/loss"] == [
            (trial["batches"], np.float32(trial["metric"]))
        ]


def test_a_run_that_failed_at_once_exports_no_points_and_replaces_no_other(survivor, server, tmp_path):
    run = steptrain.Client(server.url).start(DOOMED | {"limits": {"failures": 1}}).wait(400)
    assert run.status == "failed"
    assert run.export(tmp_path / "none.csv").read_bytes() == b"kind,epoch,batch,loss,lr\r\n"
    assert read_events(run.export(tmp_path, format="tensorboard")) == {}
    with pytest.raises(InputError, match=f"holds run {run.id}"):
        survivor.export(tmp_path, format="tensorboard")


def test_bad_requests_name_their_cause(survivor, tmp_path, monkeypatch):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(InputError, match="is a file, where a folder is needed"):
        survivor.export(tmp_path / "file", format="tensorboard")
    with pytest.raises(InputError, match="does not apply to csv"):
        survivor.export(tmp_path / "a.csv", checkpoint="best")
    monkeypatch.setattr(importlib.util, "find_spec", lambda _name: None)
    with pytest.raises(SettingError, match="pip install tensorboard"):
        survivor.export(tmp_path / "logs", format="tensorboard")
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_metric_names_become_no_formulas(folder, delimiter):
    names = ["=1+1", "a;=1+1", 'b",@SUM(1)', "c\n-1", "d\t+1", "猫"]

    class Odd(Tiny):
        def metrics(self, model, batch):
            return dict.fromkeys(names, 1.0)

    rig = Rig(folder, {"epochs": 1}, Odd)
    rig.finish()
    data = metrics_csv(folder, rig.record)
    assert {"test/=1+1", "test/猫"} <= read_table(data)[0].keys()
    rows = csv.reader(io.StringIO(data.decode("utf-8-sig"), newline=""), delimiter=delimiter)
    assert not [cell for row in rows for cell in row if cell.lstrip().startswith(("=", "+", "-", "@"))]
