"""infra/package.py, on a small project with tiny wheels. uv is offline, and reads none of the user's settings."""

import json
import os
import runpy
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import steptrain

ROOT = Path(__file__).parents[2]
SCRIPT = runpy.run_path(str(ROOT / "infra/package.py"))
SITE = SCRIPT["SITE_PACKAGES"]
THIS_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
LINUX = "py3-none-manylinux_2_28_x86_64"
PYPROJECT = """
[project]
name = "steptrain"
version = "1.2"
optional-dependencies = {azureml = ["aml"], mlflow = ["tracker"]}
[tool.hatch.build.targets.wheel]
packages = ["steptrain"]
force-include = {"function_app.py" = ""}
"""


def publish(index, name, version="1", *, tag="py3-none-any", requires=(), files=None):
    folder = index / name
    folder.mkdir(parents=True, exist_ok=True)
    info = f"{name}-{version}.dist-info"
    with zipfile.ZipFile(folder / f"{name}-{version}-{tag}.whl", "w") as wheel:
        for path, data in {f"{name}/__init__.py": f"TAG = {tag!r}", **(files or {})}.items():
            wheel.writestr(path, data)
        needs = "".join(f"Requires-Dist: {each}\n" for each in requires)
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}")
        wheel.writestr(f"{info}/WHEEL", f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n")
        wheel.writestr(f"{info}/RECORD", "".join(f"{path},,\n" for path in [*wheel.namelist(), f"{info}/RECORD"]))
    links = (f'<a href="{file.name}">{file.name}</a>' for file in folder.glob("*.whl"))
    (folder / "index.html").write_text("".join(links))


class Project:
    def __init__(self, folder):
        self.root, self.general, self.cpu = folder / "a project", folder / "general", folder / "cpu"
        self.app, self.archive = self.root / "dist/app", self.root / "dist/app.zip"
        files = {
            "pyproject.toml": PYPROJECT,
            "requirements.txt": "# a comment\ntorch>=2\ntorchvision  # another\nnumpy\n",
            "function_app.py": "",
            "local.settings.json": "{}",
            "steptrain/__init__.py": "",
            "steptrain/.env": "SECRET=1",
        }
        for name, text in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(text)
        (self.root / "infra").mkdir()
        shutil.copy(ROOT / "infra/package.py", self.root / "infra")
        self.target(THIS_PYTHON)
        bulk = dict.fromkeys(
            ["torch/include/a.h", "torch/test/a", "torch/bin/test_a", "torch/bin/torch_shm_manager"], ""
        )
        for version in ("2.1", "2.2"):
            publish(self.cpu, "torch", f"{version}+cpu", tag=LINUX, files=bulk)
        publish(self.cpu, "torchvision", "0.1+cpu", tag=LINUX, requires=["torch==2.1"])
        publish(self.cpu, "numpy", "0.1")
        publish(self.general, "torch", "3", tag=LINUX)
        publish(self.general, "torchvision", "1", tag=LINUX, requires=["torch==3"])
        publish(self.general, "numpy", "2")

    def target(self, python):
        (self.root / "infra/runtime.json").write_text(json.dumps({"python": python, "torchIndex": self.cpu.as_uri()}))

    def build(self, *arguments, code=0, **environ):
        own = {name: value for name, value in os.environ.items() if not name.startswith(("UV_", "DEPLOY_"))}
        own |= {"UV_OFFLINE": "1", "UV_NO_CONFIG": "1", "UV_NO_CACHE": "1", "UV_DEFAULT_INDEX": self.general.as_uri()}
        command = [sys.executable, self.root / "infra/package.py", *arguments]
        ended = subprocess.run(command, env=own | environ, capture_output=True, text=True)
        assert ended.returncode == code and "Traceback" not in ended.stderr, ended.stderr
        return ended.stdout + ended.stderr

    def installed(self):
        return (self.app / "requirements.txt").read_text().split()


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.mark.slow
def test_only_torch_comes_from_its_index_in_the_release_that_torchvision_needs(project):
    assert "torch 2.1+cpu" in project.build()
    assert project.installed() == ["numpy==2", "torch==2.1+cpu", "torchvision==0.1+cpu"]


@pytest.mark.slow
def test_the_zip_file_holds_what_runs_and_nothing_else(project):
    project.build(DEPLOY_BYTECODE="true")
    with zipfile.ZipFile(project.archive) as archive:
        names = set(archive.namelist())
    assert {"function_app.py", "steptrain/__init__.py", f"{SITE}/torch/bin/torch_shm_manager"} <= names
    assert f"{SITE}/torch/__pycache__/__init__.{sys.implementation.cache_tag}.pyc" in names
    unwanted = ("local.settings", ".env", "/include/", "/test/", "test_a", "infra")
    assert [name for name in names if any(word in name for word in unwanted)] == []
    assert all((project.app / name).exists() for name in names)


@pytest.mark.slow
def test_wheels_and_markers_are_chosen_for_azure_and_not_for_this_machine(project):
    project.target("3.9")  # which cannot be the Python that runs this test
    requires = ["old; python_version < '3.10'", "new; python_version >= '3.10'", "absent; sys_platform != 'linux'"]
    for tag in ("py3-none-win_amd64", "py3-none-manylinux_2_34_x86_64", "py3-none-manylinux_2_17_x86_64"):
        publish(project.general, "native", tag=tag, requires=requires)
    publish(project.general, "old")
    publish(project.general, "new")
    assert "run this with Python 3.9" in project.build("--bytecode", code=1)
    project.build("--require", "native")
    assert "old==1" in project.installed() and "new==1" not in project.installed()
    assert "manylinux_2_17" in (project.app / SITE / "native/__init__.py").read_text()


@pytest.mark.slow
def test_azds_variables_add_extras_and_requirements(project):
    for name in ("aml", "tracker", "one", "two"):
        publish(project.general, name)
    project.build(DEPLOY_AZUREML="true", DEPLOY_EXTRAS="mlflow", DEPLOY_REQUIREMENTS="one>=1,<2 two")
    assert {"aml==1", "tracker==1", "one==1", "two==1"} <= set(project.installed())


@pytest.mark.slow
def test_the_chart_library_comes_without_its_dependencies_unless_they_are_asked_for(project):
    publish(project.general, "uplot_python", requires=["ipython"])
    (project.general / "uplot_python").rename(project.general / "uplot-python")
    publish(project.general, "ipython")
    with (project.root / "requirements.txt").open("a") as file:
        file.write("uplot-python>=1,<2\n")
    project.build()
    assert "uplot_python==1" in project.installed() and "ipython==1" not in project.installed()
    project.build("--require", "ipython")
    assert "ipython==1" in project.installed()


@pytest.mark.slow
def test_a_package_over_the_limit_names_its_largest_part_and_leaves_nothing_to_deploy(project):
    publish(project.general, "heavy", files={"heavy/weights": os.urandom(300_000)})
    project.build("--limit-mb", "0.2")
    assert "largest parts are heavy (0.3 MB)" in project.build("--limit-mb", "0.2", "--require", "heavy", code=1)
    assert list(project.app.parent.iterdir()) == []


@pytest.mark.slow
def test_another_build_of_torch_is_refused(project):
    assert "torch 3 is not PyTorch's CPU build" in project.build("--torch-index", project.general.as_uri(), code=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--extra", "ray"], "Choose from azureml, mlflow"),
        (["--require", "windows"], "needs a wheel for Linux"),
        (["--require", 'not "a" name'], "could not be installed"),
    ],
)
def test_bad_input_is_named(project, arguments, words):
    publish(project.general, "windows", tag="py3-none-win_amd64")
    assert words in project.build(*arguments, code=1)


def test_the_real_app_loads_from_its_copy_and_knows_its_release(tmp_path):
    SCRIPT["copy_app"](tmp_path / "app")
    probe = (
        "import function_app, steptrain, importlib.metadata as m;"
        "print(steptrain.__path__[0], *(each.version for each in m.distributions(path=['.'])))"
    )
    printed = subprocess.check_output([sys.executable, "-c", probe], cwd=tmp_path / "app", text=True)
    assert printed.strip() == f"{tmp_path / 'app/steptrain'} {steptrain.__version__}"


def test_the_image_holds_the_same_files_as_the_package(tmp_path):
    SCRIPT["copy_app"](tmp_path / "app")
    packaged = {path.name for path in (tmp_path / "app").iterdir() if path.suffix != ".dist-info"}
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    assert {line[1:] for line in lines if line.startswith("!")} == packaged | {"requirements.txt"}
