"""Builds the package for Azure, with Linux wheels and PyTorch's CPU build, on any system.

It writes dist/app, which `azd up` deploys, and the same as dist/app.zip. DEPLOY_EXTRAS and DEPLOY_REQUIREMENTS, each
separated by spaces, add to the options. DEPLOY_AZUREML=true adds the extra that it needs, and
DEPLOY_BYTECODE=true is --bytecode.
"""

import argparse
import compileall
import importlib.util
import json
import os
import py_compile
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from collections.abc import Mapping
from importlib.metadata import distributions
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
RUNTIME = json.loads((ROOT / "infra/runtime.json").read_text(encoding="utf-8"))
LIMIT_MB = 1000
# Where the Functions worker looks.
SITE_PACKAGES = ".python_packages/lib/site-packages"
# The oldest image of the Functions host has glibc 2.31, and PyTorch needs 2.28.
PLATFORM = "x86_64-manylinux_2_28"
# A host talks to Ray over HTTP, and the other extras serve the command line.
EXTRAS = ("azureml", "mlflow")
# Each is compiled against one build of torch, so all come from one index.
TORCH_FAMILY = ("torch", "torchvision", "torchaudio")
# The dashboard serves two static files from this package, and needs none of its dependencies, such as IPython.
FILES_ONLY = "uplot-python"
# Scripts, C++ headers and test programs. torch/bin must stay, since importing torch looks for a file in it.
UNUSED = ("bin", "torch/bin/protoc*", "torch/bin/test_*", "torch/include", "torch/share", "torch/test")


class PackageError(Exception):
    pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--extra", action="append", default=[], help=f"{' or '.join(EXTRAS)}; repeatable")
    parser.add_argument("--require", action="append", default=[], help="one more package, as pip names it; repeatable")
    parser.add_argument("--torch-index", default=RUNTIME["torchIndex"], help="a mirror of PyTorch's CPU index")
    parser.add_argument("--limit-mb", type=float, default=LIMIT_MB, help="the most that the zip file may weigh")
    parser.add_argument("--bytecode", action="store_true", help="start steps sooner, with a larger package")
    options = parser.parse_args()
    try:
        wanted = requirements(options.extra, options.require, os.environ)
        bytecode = options.bytecode or is_true(os.environ.get("DEPLOY_BYTECODE", ""))
        build(wanted, options.torch_index, ROOT / "dist/app", options.limit_mb, bytecode=bytecode)
    except (PackageError, OSError) as error:
        sys.exit(f"error: {error}")


def is_true(text: str) -> bool:
    """Parse a boolean as azd does."""
    return text.lower() in {"1", "t", "true"}


def requirements(extras: list[str], more: list[str], environ: Mapping[str, str]) -> list[str]:
    extras = extras + environ.get("DEPLOY_EXTRAS", "").replace(",", " ").split()
    if is_true(environ.get("DEPLOY_AZUREML", "")):
        extras.append("azureml")
    if unknown := [extra for extra in extras if extra not in EXTRAS]:
        raise PackageError(f"a deployment has no use for the extra {unknown[0]!r}. Choose from {', '.join(EXTRAS)}.")
    optional = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["optional-dependencies"]
    lines = (ROOT / "requirements.txt").read_text(encoding="utf-8-sig").splitlines()
    wanted = [re.sub(r"(^|\s)#.*", "", line).strip() for line in lines]
    wanted += [line for extra in extras for line in optional[extra]]
    wanted += more + environ.get("DEPLOY_REQUIREMENTS", "").split()
    return list(dict.fromkeys(filter(None, wanted)))


def build(wanted: list[str], torch_index: str, folder: Path, limit_mb: float, *, bytecode: bool) -> None:
    """A build that fails leaves no package, so that neither an old one nor half of one is deployed."""
    archive = folder.with_suffix(".zip")
    folder.parent.mkdir(exist_ok=True)
    archive.unlink(missing_ok=True)
    if folder.exists():
        shutil.rmtree(folder)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        app, zipped = Path(scratch, "app"), Path(scratch, "app.zip")
        copy_app(app)
        files_only = [line for line in wanted if line.startswith(FILES_ONLY)]
        install([line for line in wanted if line not in files_only], torch_index, app / SITE_PACKAGES, Path(scratch))
        if files_only:
            install(files_only, torch_index, app / SITE_PACKAGES, Path(scratch), "--no-deps")
        versions = {each.name.lower(): each.version for each in distributions(path=[str(app / SITE_PACKAGES)])}
        check_cpu_build(versions)
        (app / "requirements.txt").write_text("".join(f"{name}=={versions[name]}\n" for name in sorted(versions)))
        prune(app / SITE_PACKAGES)
        if bytecode:
            compile_bytecode(app)
        zipped_mb, unpacked_mb = write_zip(app, zipped), megabytes(app)
        if zipped_mb > limit_mb:
            raise PackageError(
                f"the package has {zipped_mb:,.1f} MB, and the limit is {limit_mb:,g} MB. Unpacked, its largest parts "
                f"are {largest(app / SITE_PACKAGES)}. Leave requirements out, or deploy the Dockerfile."
            )
        # Without this file, azd would leave the bytecode out of its own zip file.
        (app / ".funcignore").write_text("local.settings.json\n")
        app.rename(folder)
        zipped.rename(archive)
    print(f"{archive}: {zipped_mb:,.0f} MB of the {limit_mb:,g} MB allowed, and {unpacked_mb:,.0f} MB unpacked.")
    print(f"It holds torch {versions['torch']} for Python {RUNTIME['python']}.")


def copy_app(app: Path) -> None:
    """Copy the files that a wheel has, which leaves out settings, data and tests."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    wheel = project["tool"]["hatch"]["build"]["targets"]["wheel"]
    app.mkdir()
    for name in [*wheel["packages"], *wheel["force-include"]]:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, app / name, ignore=shutil.ignore_patterns("__pycache__", ".*"))
        else:
            shutil.copy(ROOT / name, app / name)
    # So that the host can say which release it runs.
    version = project["project"]["version"]
    metadata = app / f"steptrain-{version}.dist-info/METADATA"
    metadata.parent.mkdir()
    metadata.write_text(f"Metadata-Version: 2.1\nName: steptrain\nVersion: {version}\n")


def install(wanted: list[str], torch_index: str, target: Path, scratch: Path, *options: str) -> None:
    """Install with uv, because pip evaluates environment markers for this machine and not for the target."""
    uv = [sys.executable, "-m", "uv"] if importlib.util.find_spec("uv") else [shutil.which("uv") or ""]
    if not uv[0]:
        raise PackageError('uv is missing. In this folder, run: python -m pip install -e ".[deploy]"')
    # An explicit index serves only the packages that name it. PyTorch's also has old copies of others.
    (scratch / "pyproject.toml").write_text(
        f"[project]\nname = 'deployment'\nversion = '0'\ndependencies = {json.dumps(wanted)}\n"
        f"[[tool.uv.index]]\nname = 'torch-cpu'\nurl = {json.dumps(torch_index)}\nexplicit = true\n"
        "[tool.uv.sources]\n" + "".join(f"{name} = {{index = 'torch-cpu'}}\n" for name in TORCH_FAMILY)
    )
    command = [*uv, "pip", "install", "--requirements", str(scratch / "pyproject.toml"), "--target", str(target)]
    command += ["--python", sys.executable, "--python-version", RUNTIME["python"], "--python-platform", PLATFORM]
    # A package built from source would be for this machine.
    command += ["--only-binary", ":all:", "--link-mode", "copy", *options]
    if subprocess.run(command).returncode:
        raise PackageError(
            f"the requirements could not be installed, for the reason above. Each needs a wheel for Linux and "
            f"Python {RUNTIME['python']}."
        )


def check_cpu_build(versions: Mapping[str, str]) -> None:
    for name in TORCH_FAMILY:
        if name in versions and not versions[name].endswith("+cpu"):
            raise PackageError(
                f"{name} {versions[name]} is not PyTorch's CPU build, whose version ends in +cpu. Name it among the "
                "requirements, and check that --torch-index is the CPU index."
            )


def prune(site_packages: Path) -> None:
    for path in [path for pattern in UNUSED for path in site_packages.glob(pattern)]:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def compile_bytecode(app: Path) -> None:
    """Precompile the app. Its folder is read-only on Azure, so each step process would compile torch again."""
    if f"{sys.version_info.major}.{sys.version_info.minor}" != RUNTIME["python"]:
        raise PackageError(f"bytecode is for one version of Python, so run this with Python {RUNTIME['python']}.")
    # By hash, since a zip file does not keep exact times. Some packages ship files that are not meant to compile.
    unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
    compileall.compile_dir(app, quiet=2, stripdir=str(app), invalidation_mode=unchecked)


def write_zip(app: Path, archive: Path) -> float:
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as zipped:
        for path in sorted(app.rglob("*")):
            zipped.write(path, path.relative_to(app))
    return megabytes(archive)


def largest(site_packages: Path) -> str:
    sizes = sorted(((megabytes(path), path.name) for path in site_packages.iterdir()), reverse=True)
    return ", ".join(f"{name} ({size:,.1f} MB)" for size, name in sizes[:3])


def megabytes(path: Path) -> float:
    return sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file()) / 1e6


if __name__ == "__main__":
    main()
