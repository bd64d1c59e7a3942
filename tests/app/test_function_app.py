"""What Azure asks of the app before it runs a single function."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

# In a process of its own, because other tests load torch, and an app lists its functions only once.
DESCRIBE_APP = """
import json, sys
from function_app import app

bindings = {f.get_function_name(): list(map(json.loads, f.get_raw_bindings())) for f in app.get_functions()}
print(json.dumps({"bindings": bindings, "modules": list(sys.modules)}))
"""

ONE_ACTIVITY = """
import azure.durable_functions as df

app = df.DFApp()

@app.activity_trigger(input_name="payload")
def Activity({parameters}):
    return 1
"""


@pytest.fixture(scope="module")
def app():
    return json.loads(subprocess.check_output([sys.executable, "-c", DESCRIBE_APP], cwd=ROOT))


@pytest.fixture
def index():
    python = ROOT / ".venv-indexer" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.exists():
        pytest.skip("needs Microsoft's indexer: install Python 3.13, then run `make test-all`")
    command = [python, ROOT / "tests/support/programs/index_app.py"]
    return lambda folder: subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_importing_the_app_loads_no_torch(app):
    assert "function_app" in app["modules"]
    assert "torch" not in app["modules"]


def test_every_http_function_but_the_dashboards_files_needs_a_function_key(app):
    levels = {
        name: binding["authLevel"].lower()
        for name, bindings in app["bindings"].items()
        for binding in bindings
        if binding["type"] == "httpTrigger"
    }
    unkeyed = {name: level for name, level in levels.items() if level != "function"}
    assert unkeyed == {"get_dashboard": "anonymous", "get_dashboard_asset": "anonymous"}


def test_an_instance_runs_one_activity_at_a_time():
    host = json.loads((ROOT / "host.json").read_text())
    assert host["extensions"]["durableTask"]["maxConcurrentActivityFunctions"] == 1


def test_a_changed_file_does_not_restart_the_host_under_a_step():
    assert json.loads((ROOT / "host.json").read_text())["fileWatchingEnabled"] is False


@pytest.mark.parametrize("queue", ["controlQueue", "workItemQueue"])
def test_the_work_of_a_killed_host_is_delivered_again_within_a_minute(queue):
    host = json.loads((ROOT / "host.json").read_text())
    assert host["extensions"]["durableTask"]["storageProvider"][f"{queue}VisibilityTimeout"] == "00:01:00"


def test_local_settings_hold_no_secret_and_allow_no_code():
    settings = json.loads((ROOT / "local.settings.json").read_text())
    values = settings["Values"]
    assert values["AzureWebJobsStorage"] == "UseDevelopmentStorage=true"
    for mark in ("key", "secret", "password", "token", "sig=", "steptrain_allow_code"):
        assert mark not in json.dumps(settings).lower()
    # With one thread, status calls would queue behind a step.
    assert values.get("PYTHON_THREADPOOL_THREAD_COUNT") != "1"


@pytest.mark.slow
def test_microsofts_indexer_accepts_every_function(app, index):
    indexed = index(ROOT)
    assert indexed.returncode == 0, indexed.stderr
    assert json.loads(indexed.stdout) == list(app["bindings"])
    assert {"TrainActivity", "EvaluateActivity"} <= app["bindings"].keys()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parameters", "accepted"),
    [("payload: dict", True), ("payload: dict | None", False), ("payload, extra=1", False), ("other", False)],
)
def test_the_indexer_check_can_fail(index, tmp_path, parameters, accepted):
    (tmp_path / "function_app.py").write_text(ONE_ACTIVITY.format(parameters=parameters))
    indexed = index(tmp_path)
    assert (indexed.returncode == 0) == accepted, indexed.stderr
    assert ("FunctionLoadError" in indexed.stderr) != accepted, indexed.stderr
