"""The real azure-ai-ml client against a stand-in that runs each job's command, with Azurite as the store."""

import json
import logging
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from azure.core.exceptions import ClientAuthenticationError
from azure.storage.blob import ContainerClient

import steptrain
from steptrain.control import verbs
from steptrain.errors import InputError, SettingError, UnavailableError
from steptrain.executors.azureml import start
from steptrain.executors.remote import supervision
from steptrain.spec import merge
from steptrain.store.blob import BlobStore
from tests.support.azurite import KEY, missing_requirement
from tests.support.desk import posix_only, until
from tests.support.remote.azureml import SUBSCRIPTION, TOKEN, Credential, error
from tests.support.remote.azureml_rig import (
    CLIENT,
    RECIPE,
    backend,
    own_code,
    resources,
    rig_for,
    stand_in_for_azure,
    states,
    submission,
    submitted,
    throttle,
)
from tests.support.rig import TINY, Rig
from tests.support.server import Server

pytestmark = [
    pytest.mark.slow,
    posix_only,
    pytest.mark.filterwarnings("ignore::DeprecationWarning:(azure|marshmallow)"),
]


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    if reason := missing_requirement():
        pytest.skip(reason)
    folder = tmp_path_factory.mktemp("azureml")
    with stand_in_for_azure(folder) as stand_in:
        yield stand_in


@pytest.fixture
def azure(workspace):
    yield workspace
    workspace.reset()


def test_two_workers_on_two_nodes_end_with_the_hash_of_two_local_ones(azure, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    (tmp_path / "project").mkdir()
    (tmp_path / "project/train.py").write_text(RECIPE)
    monkeypatch.chdir(tmp_path / "project")
    with Server(tmp_path / "host") as host:
        local = merge(TINY, {"recipe": "train.py:Points", "resources": {"workers": 2}})
        expected = steptrain.Client(host.url, host.home.key()).start(local).wait(400).result

    rig = rig_for(azure, own_code(azure) | {"name": "Première: ${{run}} 1", "resources": {"nodes": 2}})
    wait = rig.service.on_timer
    rig.service.on_timer = lambda: (wait(), throttle(azure, 2))
    rig.drive()
    assert rig.now.state == "completed", rig.log()
    assert rig.now.result.weights_sha256 == expected["weights_sha256"]
    assert "hello from one of 2" in rig.log()
    (job,) = azure.jobs.values()
    assert (job["status"], job["experimentName"], "identity" in job) == ("Completed", "Premiere-run-1", False)
    seen = rig.log() + str(rig.calls) + job["command"] + caplog.text
    assert [private for private in (TOKEN, KEY, SUBSCRIPTION, azure.url, "sig=") if private in seen] == []


def test_a_job_that_is_killed_is_retried_from_its_checkpoint_in_an_environment_that_the_host_names(
    azure, folder, tmp_path
):
    changes = own_code(azure, grave=str(tmp_path / "grave")) | {"checkpoint": {"every_batches": 3}}
    rig = rig_for(azure, changes, STEPTRAIN_AZUREML_ENVIRONMENT="ready:1")
    rig.drive()
    assert rig.now.state == "completed", rig.log()
    assert [job["status"] for job in azure.jobs.values()] == ["Failed", "Completed"]
    assert "(Failed: A process exited with status code" in rig.log()
    assert "starts from checkpoint g1-b" in rig.log()
    exec(RECIPE, names := {})
    assert rig.now.result.weights_sha256 == Rig(folder, recipe=names["Points"]).finish()[0].weights_sha256


@pytest.mark.parametrize("settings", [{}, {"STEPTRAIN_AZUREML_ENVIRONMENT": "ready:1"}])
def test_a_requirement_that_cannot_be_installed_fails_the_run_at_once(azure, settings):
    rig = rig_for(azure, {"requirements": ["greeting==2"]}, **settings)
    rig.drive()
    assert (rig.now.error.code, len(azure.jobs)) == ("bad_setting", 1)
    assert "requirements: " in rig.now.error.message
    assert "greeting==2" in rig.log()


def test_a_cancel_ends_the_processes_of_a_running_job(azure):
    rig = rig_for(azure, {"epochs": 10**6, "data": "mnist-sample"}, STEPTRAIN_AZUREML_ENVIRONMENT="ready:1")
    assert rig.deliver("TrainActivity", rig.plan().train_payload())["status"] == "waiting"
    until(lambda: states(azure) == {"Running"})
    verbs.cancel(rig.settings, rig.record)
    supervision.stop_jobs(rig.settings, rig.run)
    until(lambda: states(azure) == {"Canceled"})
    for name in (*azure.jobs, "absent"):
        backend(azure).stop(name)
    assert [backend(azure).status(name).phase for name in (*azure.jobs, "absent")] == ["ended", "absent"]


@pytest.mark.parametrize("state", ["NotResponding", "SomethingNew"])
def test_a_job_in_an_odd_state_is_not_left_to_bill(azure, state):
    rig = rig_for(azure, {"limits": {"queue_seconds": 1e-9}})
    azure.runs_jobs = False
    rig.service.on_timer = lambda: [job.update(status=state) for job in azure.jobs.values()]
    rig.drive()
    assert (rig.now.error.code, states(azure)) == ("queue_timeout", {"Canceled"})
    assert f"Azure ML says: {state}" in rig.now.error.message


def test_submits_that_race_or_repeat_make_one_job_and_later_jobs_upload_nothing(azure):
    job, both = submission(), threading.Barrier(2, timeout=45)
    azure.intercept = lambda method, path: both.wait() * 0 if method == "PUT" and "/jobs/" in path else None
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(backend(azure).submit, [job, job]))
    assert list(azure.jobs) == [job.name]
    azure.intercept, azure.requests = lambda *_: None, []
    backend(azure).submit(job)
    assert [method for method, _ in azure.requests] == ["GET"]
    later = submitted(azure, submission())
    assert not any(path.endswith("startPendingUpload") for _, path in azure.requests)
    assert later["environmentId"] == azure.jobs[job.name]["environmentId"]


def test_brief_throttling_is_waited_out_and_more_is_left_to_the_orchestrator(azure):
    throttle(azure, 2, where="/jobs/")
    assert submitted(azure, submission())["status"] == "Queued"
    for seconds, requests in ((0, 3), (3600, 1)):
        throttle(azure, 99, seconds)
        azure.requests.clear()
        with pytest.raises(UnavailableError, match="429"):
            backend(azure).status("any")
        assert len(azure.requests) == requests


def test_a_service_that_does_not_answer_holds_no_call(azure, monkeypatch):
    monkeypatch.setattr(f"{CLIENT}._DEADLINE_SECONDS", 0.1)
    released = threading.Event()
    azure.intercept = lambda *_: released.wait(60) and None
    with pytest.raises(UnavailableError, match="in time"):
        backend(azure).status("any")
    released.set()
    until(lambda: "azureml" not in [thread.name for thread in threading.enumerate()])


def test_an_upload_that_is_refused_ends_in_an_error_without_its_address(azure):
    address = f"{azure.store.container.url}?sv=2020-01-01&sig=d3Jvbmc"
    upload = {"blobUri": address, "credential": {"credentialType": "SAS", "sasUri": address}}
    answer = (200, {"blobReferenceForConsumption": upload})
    azure.intercept = lambda _method, path: answer if path.endswith("startPendingUpload") else None
    with pytest.raises(SettingError, match="storage") as raised:
        backend(azure).submit(submission())
    assert ("127.0.0.1" in raised.value.message, azure.jobs) == (False, {})


@pytest.mark.parametrize(
    ("asked", "nodes", "per_node", "cuda"),
    [
        ({}, 1, None, False),
        ({"workers": 4, "nodes": 2}, 2, 2, False),
        ({"compute": "gpu"}, 1, None, True),
        ({"compute": "gpu", "device": "cpu"}, 1, None, False),
        ({"compute": "gpu", "gpus": 4}, 1, 4, True),
        ({"compute": "gpu", "gpus": 9}, 3, 3, True),
    ],
)
def test_a_job_takes_the_fewest_nodes_that_hold_its_workers(azure, asked, nodes, per_node, cuda):
    job = submitted(azure, submission(resources=resources(**asked)))
    spread = per_node and {"distributionType": "PyTorch", "processCountPerInstance": per_node}
    assert (job["resources"]["instanceCount"], job.get("distribution")) == (nodes, spread)
    worker = start.worker_environment(job["environmentVariables"], tempfile.gettempdir())
    assert json.loads(worker[start.RESOURCES])["nodes"] == nodes
    assert job["computeId"].endswith(f"/computes/{asked.get('compute', 'cpu')}")
    assert job["limits"] == {"jobLimitsType": "Command", "timeout": "PT1H15M"}
    assert ("cuda" in azure.assets[job["environmentId"]]["properties"]["image"]) == cuda


def test_a_host_that_may_not_list_sizes_takes_the_specs_word(azure):
    azure.intercept = lambda _method, path: path.endswith("vmSizes") and error(403, "AuthorizationFailed")
    job = submitted(azure, submission(resources=resources(compute="gpu", gpus=16, nodes=2)), IMAGE="lab.test/base:3")
    assert job["distribution"]["processCountPerInstance"] == 8
    assert azure.assets[job["environmentId"]]["properties"]["image"] == "lab.test/base:3"


def test_a_host_that_may_not_list_sizes_is_told_the_gpus_of_its_cluster_or_refuses_to_guess(azure):
    azure.intercept = lambda _method, path: path.endswith("vmSizes") and error(403, "AuthorizationFailed")
    job = submitted(azure, submission(resources=resources(gpus=4)), COMPUTE="gpu", GPUS_PER_NODE=1)
    assert (job["resources"]["instanceCount"], job["distribution"]["processCountPerInstance"]) == (4, 1)
    for settings in ({}, {"COMPUTE": "cpu", "GPUS_PER_NODE": 1}):
        with pytest.raises(InputError, match=r"^resources\.nodes: .* STEPTRAIN_AZUREML_GPUS_PER_NODE"):
            backend(azure, **settings).check(resources(compute="gpu", gpus=4))
    backend(azure).check(resources(compute="gpu", gpus=1))
    with pytest.raises(SettingError, match="GPUS_PER_NODE must be a whole number"):
        backend(azure, GPUS_PER_NODE="four")


@pytest.mark.parametrize(("name", "experiment"), [("猫と犬", "run-1"), ("_a/b.c ", "a-b-c"), ("x" * 999, "x" * 250)])
def test_any_run_name_gives_an_experiment(azure, name, experiment):
    assert submitted(azure, submission(run_name=name))["experimentName"] == experiment


@pytest.mark.parametrize("line", ["a @ file:///${HOME}", "a @ file:///a\n--pre", "a; os_name == 'x --pre'"])
def test_a_requirement_cannot_carry_a_variable_or_an_option(azure, line):
    with pytest.raises(InputError, match=r"^requirements: "):
        backend(azure).submit(submission(requirements=[line]))


def test_without_a_signature_a_job_signs_in_as_its_cluster(azure):
    job = submitted(azure, submission(environment={start.STORE_ADDRESS: azure.url}))
    assert job["identity"] == {"identityType": "Managed"}
    node = job["environmentVariables"] | {"DEFAULT_IDENTITY_CLIENT_ID": "its-own"}
    worker = start.worker_environment(node, tempfile.gettempdir())
    assert worker["AzureWebJobsStorage__credential"] == "managedidentity"
    assert worker["AzureWebJobsStorage__clientId"] == "its-own"

    by_identity = BlobStore(ContainerClient(f"{azure.url}/account", "runs", Credential()))
    backend(azure, by_identity).check(resources())
    azure.has_identity = False
    backend(azure).check(resources())
    with pytest.raises(SettingError, match="has no managed identity"):
        backend(azure, by_identity).check(resources())


def test_output_is_the_error_and_the_end_of_each_workers_log_without_addresses(azure):
    azure.jobs["done"] = {"status": "Running"}
    long = "".join(f"line {number}\n" for number in range(50_000)).encode()
    logs = {"user_logs/std_log_process_0.txt": long, "user_logs/std_log_process_1.txt": b"\xff at https://a.test/?b"}
    azure.end("done", f"Out of memory, see {azure.url}", logs | {"user_logs/std_log_process_2.txt": b""})
    lines = backend(azure).output("done").splitlines()
    assert {"Out of memory, see ***", "line 49999", "\ufffd at ***"} <= set(lines)
    assert len(lines) < 60
    assert backend(azure).output("absent") == ""


@pytest.mark.parametrize(
    ("settings", "asked", "field"),
    [
        ({"SUBSCRIPTION": ""}, {}, "SUBSCRIPTION"),
        ({"SUBSCRIPTION": "Pay-As-You-Go"}, {}, "SUBSCRIPTION"),
        ({"SUBSCRIPTION": SUBSCRIPTION.replace("cafe", "beef")}, {}, "SUBSCRIPTION"),
        ({"RESOURCE_GROUP": "other"}, {}, "RESOURCE_GROUP"),
        ({"WORKSPACE": "other"}, {}, "WORKSPACE"),
        ({"WORKSPACE": "bench/jobs"}, {}, "WORKSPACE"),
        ({"COMPUTE": "other"}, {}, "COMPUTE"),
        ({"ENVIRONMENT": "ready"}, {}, "ENVIRONMENT"),
        ({"ENVIRONMENT": "ready:2"}, {}, "ENVIRONMENT"),
        ({"ENVIRONMENT": "other@latest"}, {}, "ENVIRONMENT"),
        ({"ENVIRONMENT": "ready:1", "IMAGE": "base"}, {}, "IMAGE"),
        ({"COMPUTE": ""}, {}, "resources.compute"),
        ({}, {"compute": "local"}, "resources.compute"),
        ({}, {"nodes": 3}, "resources.nodes"),
        ({}, {"gpus": 1}, "resources.gpus"),
        ({}, {"device": "cuda"}, "resources.device"),
        ({}, {"compute": "gpu", "gpus": 20}, "resources.gpus"),
        ({}, {"compute": "gpu", "gpus": 8, "nodes": 1}, "resources.gpus"),
    ],
)
def test_what_could_never_run_is_refused_by_the_name_of_its_setting(azure, settings, asked, field):
    kind, field = (InputError, field) if "." in field else (SettingError, f"STEPTRAIN_AZUREML_{field}")
    with pytest.raises(kind, match=field) as raised:
        backend(azure, **settings).check(resources(**asked))
    assert raised.value.field == field
    assert SUBSCRIPTION[:8] not in raised.value.message


def test_a_store_that_nodes_cannot_see_is_refused(azure, folder, monkeypatch):
    with pytest.raises(SettingError, match="STEPTRAIN_STORE is a folder"):
        backend(azure, folder).check(resources())
    monkeypatch.setattr("steptrain.executors.azureml.jobs._LOCAL_SERVICE", "NOT_SET")
    with pytest.raises(SettingError, match="STEPTRAIN_STORE is an emulator"):
        backend(azure).check(resources())


@pytest.mark.parametrize(("status", "kind"), [(401, SettingError), (403, SettingError), (503, UnavailableError)])
def test_a_refusal_is_told_from_an_outage(azure, status, kind):
    azure.intercept = lambda _method, path: error(status, "Refused", path)
    with pytest.raises(kind, match="AZURE_CLIENT_ID" if kind is SettingError else "503"):
        backend(azure).check(resources())


def test_a_host_that_cannot_sign_in_starts_no_run_but_keeps_one_that_is_under_way(azure, monkeypatch):
    def refuse(*_arguments, **_options):
        raise ClientAuthenticationError(f"no answer from {azure.url}")

    monkeypatch.setattr(Credential, "get_token", refuse)
    with pytest.raises(SettingError, match="az login"):
        backend(azure, WORKSPACE="no-token-yet").check(resources())
    with pytest.raises(UnavailableError, match="az login"):
        backend(azure, WORKSPACE="no-token-yet").status("any")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_names_the_workspace(azure, tmp_path, encoding):
    unset = {"SUBSCRIPTION": "", "RESOURCE_GROUP": "", "WORKSPACE": ""}
    named = {"subscription_id": SUBSCRIPTION, "resource_group": "lab", "workspace_name": "bench", "region": None}
    scoped = {"Id": None, "Scope": f"/subscriptions/{SUBSCRIPTION}/resourceGroups/lab/providers/ML/workspaces/bench"}
    file = tmp_path / "config.json"
    for document, path in ((named, file), (scoped, tmp_path)):
        file.write_text(json.dumps(document), encoding)
        assert submitted(azure, submission(), CONFIG=path, **unset)["status"] == "Queued"
    for text in (json.dumps(named | {"workspace_name": "other"}), '{"subscription_id": 1}', "[]", "<html>"):
        file.write_text(text, encoding)
        with pytest.raises(SettingError, match=r"^STEPTRAIN_AZUREML_CONFIG: "):
            backend(azure, CONFIG=file, **unset).check(resources())
    with pytest.raises(SettingError, match="cannot be read"):
        backend(azure, CONFIG=tmp_path / "missing.json")


def test_a_missing_extra_is_named(azure, monkeypatch):
    monkeypatch.setitem(sys.modules, "azure.ai.ml", None)
    with pytest.raises(SettingError, match=r"azureml extra: run .* pip install azure-ai-ml"):
        backend(azure)
