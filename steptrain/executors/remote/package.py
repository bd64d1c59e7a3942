"""steptrain itself, as a job gets it. A job so always runs the release of the host that submitted it."""

import functools
import io
import zipfile
from pathlib import Path

from steptrain.system.app_root import app_root

# Those of the project's dependencies that a step imports.
REQUIREMENTS = [
    "azure-identity>=1.19",
    "azure-storage-blob>=12.28",
    "charset-normalizer>=3.4",
    "filelock>=3.16",
    "numpy>=1.26",
    "packaging>=24",
    "Pillow>=11",
    "psutil>=6",
    "pydantic>=2.9,<3",
    "requests>=2.32",
    "ruamel.yaml>=0.18",
    "safetensors>=0.5",
    "tenacity>=9",
    "torch>=2.6",
    "torchvision>=0.21",
]

_LEFT_OUT = {"_app", "__pycache__", "dashboard"}


def files() -> dict[str, Path]:
    """By their paths in the job's working folder, which is laid out as a wheel is."""
    package, app = Path(__file__).resolve().parents[2], app_root()
    own = {file.relative_to(package.parent): file for file in package.rglob("*") if file.is_file()}
    found = {path.as_posix(): file for path, file in own.items() if _LEFT_OUT.isdisjoint(path.parts)}
    for file in [app / "host.json", *(app / "models").glob("*.py")]:
        found[f"steptrain/_app/{file.relative_to(app).as_posix()}"] = file
    return dict(sorted(found.items()))


@functools.cache
def archive() -> bytes:
    """A zip file, the same to the byte on every instance of one deployment."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as zipped:
        for path, file in files().items():
            zipped.writestr(zipfile.ZipInfo(path), file.read_bytes(), zipfile.ZIP_DEFLATED)
    return buffer.getvalue()
