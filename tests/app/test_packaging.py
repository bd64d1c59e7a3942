"""steptrain as a user installs it: from a wheel or a git URL, with the checkout out of reach."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(*command, cwd):
    """Run without the variables that would lead Python or git back to the checkout."""
    environ = {k: v for k, v in os.environ.items() if k != "PYTHONPATH" and not k.startswith("GIT_")}
    finished = subprocess.run(command, cwd=cwd, env=environ, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a fresh repository, so that changes are tested before they are committed."""
    if not shutil.which("git") or not (ROOT / ".git").exists():
        pytest.skip("needs git, and a clone of the project")
    copy = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-verify", "--message", "Snapshot"]):
        run(*git, *arguments, cwd=copy)
    return copy


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    # Compiled first, as in any checkout that has been run.
    run(sys.executable, "-m", "compileall", "-q", "steptrain", "triggers", cwd=repository)
    dist = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", dist, cwd=repository)
    return next(dist.glob("*.whl"))


def borrowing_environment(folder):
    """Make an empty virtual environment that can import this one's packages, since torch is gigabytes.

    Python does not read the .pth files of a folder that a .pth file adds, so the editable install of the
    checkout is not borrowed with them.
    """
    venv.create(folder, symlinks=os.name != "nt")
    paths = sysconfig.get_paths("venv", vars={"base": folder, "platbase": folder})
    borrowed = {sysconfig.get_path("purelib"), sysconfig.get_path("platlib")}
    Path(paths["purelib"], "borrowed.pth").write_text("\n".join(borrowed))
    return Path(paths["scripts"]), Path(paths["purelib"])


@pytest.mark.slow
def test_the_wheel_holds_the_app_and_no_local_files(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert {"steptrain/_app/function_app.py", "steptrain/data/builtin/mnist_sample/CREDIT.md"} <= set(names)
    static = [path for path in (ROOT / "steptrain/dashboard/static").rglob("*") if path.is_file()]
    assert static and {path.relative_to(ROOT).as_posix() for path in static} <= set(names)
    assert [name for name in names if "__pycache__" in name or "local.settings" in name] == []
    # With that file, our `models` would hide a user's folder of the same name.
    assert "steptrain/_app/models/__init__.py" not in names


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "repository"])
def test_an_installed_copy_trains_in_an_empty_folder(source, request, tmp_path):
    path = request.getfixturevalue(source)
    requirement = path if source == "wheel" else f"git+{path.as_uri()}"
    scripts, site_packages = borrowing_environment(tmp_path / "venv")
    empty = tmp_path / "empty"
    empty.mkdir()

    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--ignore-installed"]
    run(
        scripts / "python",
        "-m",
        "pip",
        "--disable-pip-version-check",
        "install",
        *offline,
        requirement,
        cwd=empty,
    )
    installed = {path.name for path in site_packages.iterdir() if path.suffix != ".dist-info"}
    assert installed == {"borrowed.pth", "steptrain"}
    probe = "import importlib.util as u, steptrain; print(u.find_spec('function_app'), steptrain.__path__[0])"
    assert run(scripts / "python", "-c", probe, cwd=empty).strip() == f"None {site_packages / 'steptrain'}"

    arguments = ["run", "--set", "data=mnist-sample", "--set", "epochs=1", "--json"]
    finished = json.loads(run(scripts / "steptrain", *arguments, cwd=empty))
    assert finished["status"] == "completed"
    assert finished["result"]["accuracy"] > 0.8
