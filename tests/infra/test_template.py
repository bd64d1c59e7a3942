"""The Bicep, through Microsoft's compiler and linter. What Azure would make of the template is not tested."""

import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from ruamel.yaml import YAML

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
ROLES = {
    "f6c7c914-8db3-469d-8ca1-694a8f32e121": "AzureML Data Scientist",
    "ba92f5b4-2d11-453d-a403-e96b0029c9fe": "Storage Blob Data Contributor",
    "b7e6dc6d-f1e8-4753-8033-0f276bb0955b": "Storage Blob Data Owner",
    "3913510d-42f4-4e42-8a64-420c390055eb": "Monitoring Metrics Publisher",
    "974c5e8b-45b9-4653-ba55-5f855dd0fb88": "Storage Queue Data Contributor",
    "0a9a7e1f-b9d0-4cc4-a60d-0319b160aaa3": "Storage Table Data Contributor",
}


@pytest.fixture(scope="module")
def built():
    command = shlex.split(os.environ.get("BICEP", "bicep"))
    if not shutil.which(command[0]):
        pytest.skip("needs the Bicep compiler: put `bicep` on PATH, or its command in BICEP")
    return subprocess.run(
        [*command, "build", "--no-restore", "--stdout", ROOT / "infra/main.bicep"],
        env=os.environ | {"DOTNET_CLI_TELEMETRY_OPTOUT": "1"},
        capture_output=True,
        text=True,
    )


@pytest.fixture(scope="module")
def template(built):
    assert built.returncode == 0, built.stderr
    return json.loads(built.stdout)


def resources(template):
    listed = template["resources"]
    return [each for each in (listed.values() if isinstance(listed, dict) else listed) if not each.get("existing")]


@pytest.fixture(scope="module")
def modules(template):
    return {each["name"]: each for each in resources(template) if each["type"] == "Microsoft.Resources/deployments"}


def of_type(modules, kind):
    inner = (each for module in modules.values() for each in resources(module["properties"]["template"]))
    return [each for each in inner if each["type"].endswith(f"/{kind}")]


def test_it_builds_and_lints_without_a_warning(built):
    assert (built.returncode, built.stderr) == (0, "")


def test_no_key_opens_storage_or_logs_and_none_is_read(built, modules):
    accounts = [each["properties"] for each in of_type(modules, "storageAccounts")]
    assert [(each["allowSharedKeyAccess"], each["allowBlobPublicAccess"]) for each in accounts] == [(False, False)] * 2
    assert [each["properties"]["DisableLocalAuth"] for each in of_type(modules, "components")] == [True]
    assert [each["properties"]["adminUserEnabled"] for each in of_type(modules, "registries")] == [False]
    assert not re.search(r"(?i)\blist\w*\(|accountkey", built.stdout)


def test_each_identity_has_these_roles_and_no_others(modules):
    granted = []
    for name, module in modules.items():
        inner = module["properties"]["template"]
        for each in of_type({name: module}, "roleAssignments"):
            names = re.findall(r"variables\('roles'\)\.(\w+)", each["properties"]["roleDefinitionId"])
            assert names, "a role that roles.bicep does not list"
            who = "cluster" if re.search("computes|cluster", each["properties"]["principalId"]) else "app"
            scope = re.match(r"\[\w+\('([^']+)'", each["scope"])[1].replace("/{0}", "").replace("/{1}", "")
            granted += [(name, who, ROLES[inner["variables"]["roles"][role]], scope.split("/")[1:]) for role in names]
    assert sorted((*rest, [part for part in scope if "{" not in part][-1]) for *rest, scope in granted) == [
        ("azureml", "app", "AzureML Data Scientist", "workspaces"),
        ("azureml", "app", "Storage Blob Data Contributor", "storageAccounts"),
        ("azureml", "cluster", "Storage Blob Data Contributor", "containers"),
        ("azureml", "cluster", "Storage Blob Data Contributor", "storageAccounts"),
        ("foundation", "app", "Monitoring Metrics Publisher", "components"),
        ("foundation", "app", "Storage Blob Data Owner", "storageAccounts"),
        ("foundation", "app", "Storage Queue Data Contributor", "storageAccounts"),
        ("foundation", "app", "Storage Table Data Contributor", "storageAccounts"),
    ]


def test_by_default_little_can_be_spent_and_no_uploaded_code_runs(template, modules):
    defaults = {name: each.get("defaultValue") for name, each in template["parameters"].items()}
    wanted = {"maxInstances": 4, "alwaysReady": 0, "allowCode": False, "azureML": False, "gpuNodes": 4}
    assert {name: defaults[name] for name in wanted} == wanted
    (site,), (cluster,) = of_type(modules, "sites"), of_type(modules, "computes")
    cap = site["properties"]["functionAppConfig"]["scaleAndConcurrency"]["maximumInstanceCount"]
    assert cap == modules["app"]["properties"]["parameters"]["maxInstances"]["value"] == "[parameters('maxInstances')]"
    scale = cluster["properties"]["properties"]["scaleSettings"]
    assert (scale["minNodeCount"], scale["maxNodeCount"]) == (0, "[parameters('gpuNodes')]")
    assert modules["azureml"]["condition"] == "[parameters('azureML')]"


def test_an_instance_serves_many_requests_and_what_is_kept_ready_serves_steps(modules):
    scale = of_type(modules, "sites")[0]["properties"]["functionAppConfig"]["scaleAndConcurrency"]
    assert scale["triggers"]["http"]["perInstanceConcurrency"] == 16
    assert "'name', 'durable', 'instanceCount', parameters('alwaysReady')" in scale["alwaysReady"]


def test_the_app_is_told_the_gpus_on_a_node_and_the_default_cluster_has_four(template, modules):
    defaults = {name: each.get("defaultValue") for name, each in template["parameters"].items()}
    inner = modules["azureml"]["properties"]["template"]
    assert inner["variables"]["gpusBySize"][defaults["gpuSize"].lower()] * defaults["gpuNodes"] == 4
    assert "variables('gpus')" in inner["outputs"]["settings"]["value"]["STEPTRAIN_AZUREML_GPUS_PER_NODE"]


def test_it_sets_nothing_that_flex_has_replaced(built):
    replaced = "FUNCTIONS_WORKER_|FUNCTIONS_EXTENSION_VERSION|WEBSITE_|SCM_DO_BUILD|ENABLE_ORYX|linuxFxVersion|alwaysOn"
    assert built.stdout and not re.search(replaced, built.stdout)


def test_every_setting_of_steptrains_is_one_that_it_reads(built):
    source = "".join(file.read_text(encoding="utf-8") for file in (ROOT / "steptrain").rglob("*.py"))
    names = set(re.findall(r"STEPTRAIN_\w+", built.stdout))
    assert "STEPTRAIN_ALLOW_CODE" in names
    assert [name for name in names if name not in source] == []


def test_azd_finds_its_service_and_the_manual_has_every_parameter(template, modules):
    (service,) = YAML(typ="safe").load((ROOT / "azure.yaml").read_text())["services"]
    assert f"'azd-service-name', '{service}'" in of_type(modules, "sites")[0]["tags"]
    text = (ROOT / "infra/main.parameters.json").read_text()
    assert set(json.loads(text)["parameters"]) == set(template["parameters"]) - {"thisMonth"}
    manual = (ROOT / "docs/deploying.md").read_text(encoding="utf-8")
    assert [name for name in re.findall(r"DEPLOY_\w+", text) if f"`{name}`" not in manual] == []
