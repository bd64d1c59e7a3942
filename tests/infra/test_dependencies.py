"""A deployment and a remote job install less than `pip install .` does, and must need no more than they install."""

import ast
import subprocess
import sys
import tomllib
from pathlib import Path
from unittest.mock import Mock

import pytest
from azure.storage.blob import ContainerClient
from packaging.requirements import Requirement

from steptrain.executors.remote import package
from steptrain.store.blob import container_client

ROOT = Path(__file__).parents[2]
DEPLOYED = [line for line in (ROOT / "requirements.txt").read_text().splitlines() if line and line[0] != "#"]
# By distribution, the module that it installs.
CLIENT_ONLY = {
    "huggingface-hub": "huggingface_hub",
    "pathspec": "pathspec",
    "rich": "rich",
    "ruamel.yaml": "ruamel.yaml",
    "typer": "typer",
}
NOT_DEPLOYED = [*CLIENT_ONLY.values(), "IPython"]
NOT_IN_A_JOB = ["aiohttp", "azure.durable_functions", "azure.functions", "optuna", "yaml"]
CLIENT_CODE = ("steptrain.__main__", "steptrain.cli", "steptrain.client", "steptrain.spec.files")

# None in sys.modules makes an import fail, as if the package were not installed.
WITHOUT_THEM = f"""
import importlib, pathlib, pkgutil, sys
sys.modules.update(dict.fromkeys({NOT_DEPLOYED + NOT_IN_A_JOB}))

import steptrain.training
for module in pkgutil.walk_packages(steptrain.training.__path__, "steptrain.training."):
    importlib.import_module(module.name)
for name in {NOT_IN_A_JOB}:
    del sys.modules[name]

import function_app
from steptrain.dashboard import assets
from steptrain.store import FolderStore
from tests.support.rig import Rig

assert function_app.app.get_functions() and assets.find("").plain
assert Rig(FolderStore(pathlib.Path(sys.argv[1]))).drive()["weights_sha256"]
"""


def is_within(module, packages):
    return any(f"{module}.".startswith(f"{each}.") for each in packages)


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_requirements_txt_is_pyprojects_list_without_what_only_the_client_needs():
    lines = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert [line for line in lines if Requirement(line).name not in CLIENT_ONLY] == DEPLOYED
    assert CLIENT_ONLY.keys() <= {Requirement(line).name for line in lines}


def test_a_remote_job_installs_within_the_same_bounds():
    assert set(package.REQUIREMENTS) <= set(DEPLOYED)


def test_azureml_mlflow_fits_beside_it_and_azurite_is_found_without_a_newer_sdk(monkeypatch):
    """azureml-mlflow 1.62 needs azure-storage-blob 12.27.1 or older, which does not know UseDevelopmentStorage."""
    (blob,) = (each for each in map(Requirement, DEPLOYED) if each.name == "azure-storage-blob")
    assert "12.27.1" in blob.specifier
    connect = Mock(wraps=ContainerClient.from_connection_string)
    monkeypatch.setattr(ContainerClient, "from_connection_string", connect)
    client = container_client({"AzureWebJobsStorage": "UseDevelopmentStorage=true"}, "runs")
    assert client.url == "http://127.0.0.1:10000/devstoreaccount1/runs"
    assert "usedevelopmentstorage" not in connect.call_args.args[0].lower()


def test_no_code_on_the_host_imports_the_clients_packages_even_inside_a_function():
    folders = ("activities", "models", "orchestrators", "steptrain", "triggers")
    files = [ROOT / "function_app.py", *(file for folder in folders for file in (ROOT / folder).rglob("*.py"))]
    found = {
        (file.relative_to(ROOT).as_posix(), name)
        for file in files
        if not is_within(".".join(file.relative_to(ROOT).with_suffix("").parts), CLIENT_CODE)
        for name in imports_of(file)
        if is_within(name, [*NOT_DEPLOYED, "uplot", *CLIENT_CODE])
    }
    # The package offers these two, and imports them only when they are asked for.
    assert found == {("steptrain/__init__.py", f"steptrain.client.{name}") for name in ("Client", "Run")}


@pytest.mark.slow
def test_the_app_loads_and_a_run_trains_without_them(tmp_path):
    subprocess.run([sys.executable, "-c", WITHOUT_THEM, tmp_path], cwd=ROOT, check=True)
