"""The four files that a browser requests, built once in each process."""

import functools
import gzip
import hashlib
import importlib.util
import re
from dataclasses import dataclass
from pathlib import Path
from string import Template
from typing import Self

from steptrain.errors import NotFoundError, SettingError

_STATIC = Path(__file__).with_name("static")
_STYLES = ("base", "forms", "widgets", "runs", "run", "charts", "records")
_IMPORT = re.compile(r'^import \{(?:\s*\w+,)*\s*\w*\s*\} from "(\.\.?/[\w/-]+\.js)";\n', re.MULTILINE)
_EXPORT = re.compile(r"^export (?=const |class |function |async function )", re.MULTILINE)
_LEFT_OVER = re.compile(r"^(?:import|export)\b.*", re.MULTILINE)

# Trusted types make the browser refuse innerHTML and similar calls, so users' text cannot become markup by mistake.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)


@dataclass(frozen=True)
class Asset:
    media_type: str
    plain: bytes
    gzipped: bytes
    version: str
    immutable: bool

    @classmethod
    def of(cls, media_type: str, text: str, *, immutable: bool = True) -> Self:
        plain = text.encode()
        return cls(media_type, plain, gzip.compress(plain, mtime=0), hashlib.sha256(plain).hexdigest()[:16], immutable)

    @property
    def headers(self) -> dict[str, str]:
        return {
            "Content-Type": f"{self.media_type}; charset=utf-8",
            "Cache-Control": "public, max-age=31536000, immutable" if self.immutable else "no-cache",
            "ETag": f'W/"{self.version}"',
            "Vary": "Accept-Encoding",
            "Content-Security-Policy": _POLICY,
            "X-Content-Type-Options": "nosniff",
            "Referrer-Policy": "same-origin",
        }


def find(name: str) -> Asset:
    """Return the asset of this name, or the page for an empty name. A name is never used as a path."""
    if (asset := _assets().get(name)) is None:
        raise NotFoundError("the dashboard has no such file. After an upgrade, load /api/dashboard again")
    return asset


@functools.cache
def _assets() -> dict[str, Asset]:
    library = _chart_library()
    styles = [library / "uPlot.min.css", *(_STATIC / "css" / f"{name}.css" for name in _STYLES)]
    parts = {
        ("app", "js"): Asset.of("text/javascript", link(_STATIC / "js" / "main.js")),
        ("charts", "js"): Asset.of("text/javascript", _text(library / "uPlot.iife.js") + "\nexport default uPlot;\n"),
        ("style", "css"): Asset.of("text/css", "\n".join(map(_text, styles))),
    }
    names = {stem: f"{stem}-{asset.version}.{suffix}" for (stem, suffix), asset in parts.items()}
    page = Asset.of("text/html", Template(_text(_STATIC / "index.html")).substitute(names), immutable=False)
    return {"": page} | {names[stem]: asset for (stem, _), asset in parts.items()}


def _chart_library() -> Path:
    """Find uPlot's files without importing their package, which needs IPython. A deployment leaves that out."""
    spec = importlib.util.find_spec("uplot")
    for package in (spec and spec.submodule_search_locations) or []:
        if (Path(package) / "static" / "uPlot.iife.js").is_file():
            return Path(package) / "static"
    raise SettingError("the dashboard's chart library is missing on the host. Install it: pip install uplot-python")


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8")


def link(entry: Path) -> str:
    """Join `entry` and the ES modules that it imports into one script, because on Azure each request is billed.

    The modules then share one scope, so their top-level names must differ, or the browser refuses the script.
    """
    seen: set[Path] = set()
    parts: list[str] = []

    def add(path: Path) -> None:
        if path in seen:
            return
        seen.add(path)
        source = path.read_text(encoding="utf-8")
        for name in _IMPORT.findall(source):
            add((path.parent / name).resolve())
        body = _EXPORT.sub("", _IMPORT.sub("", source))
        if line := _LEFT_OVER.search(body):
            raise ValueError(f"{path.name}: only named imports and exported declarations can be joined: {line[0]}")
        parts.append(f"// {path.name}\n{body}")

    add(entry.resolve())
    return "\n".join(parts)
