"""Finds the file that a map names, though the map may have been written on another system."""

import os
import re
from pathlib import Path

from steptrain.data.images.decoding import has_image_suffix
from steptrain.data.spelling import normal

_ABSOLUTE = re.compile(r"[A-Za-z]:/|/")


class Locator:
    """Slashes may lean either way, and letter case and the form of accents count only where they tell files apart."""

    def __init__(self, base: Path, *, by_id: bool = False) -> None:
        self.base = base
        self.by_id = by_id
        """Whether the map leaves out the suffixes, as in 7 for 7.png."""
        self.moved_from: list[str] | None = None
        """Where the base was when the map got its absolute paths, if those lead nowhere now."""
        self._listings: dict[str, dict[str, list[str]]] = {}
        self._stems: dict[str, dict[str, list[str]]] = {}

    def find(self, written: str) -> str | None:
        """For an id, the first of `images_called`."""
        if self.by_id:
            return next(iter(self.images_called(written)), None)
        text = written.replace("\\", "/")
        parts = [part for part in text.split("/") if part not in {"", "."}]
        if not _ABSOLUTE.match(text):
            return self._below_base(parts)
        if os.path.isfile(text):  # noqa: PTH113
            return os.path.normpath(text)
        for dropped in range(len(parts)):
            # One old place for the whole map, or a missing file could be taken for a namesake further up.
            if self.moved_from in (None, parts[:dropped]) and (file := self._below_base(parts[dropped:])):
                self.moved_from = parts[:dropped]
                return file
        return None

    def images_called(self, written: str) -> list[str]:
        """The images that have this path but for their suffix."""
        *parts, stem = written.replace("\\", "/").split("/")
        if (folder := self._follow([part for part in parts if part not in {"", "."}])) is None:
            return []
        if folder not in self._stems:
            stems = self._stems[folder] = {}
            for name in sorted(name for names in self._listing(folder).values() for name in names):
                if has_image_suffix(name):
                    stems.setdefault(_folded(name.rpartition(".")[0]), []).append(name)
        names = self._stems[folder].get(_folded(stem), [])
        exact = [name for name in names if name.rpartition(".")[0] == stem]
        return [folder + os.sep + name for name in exact or names]

    def _below_base(self, parts: list[str]) -> str | None:
        path = self._follow(parts)
        return path if path and os.path.isfile(path) else None  # noqa: PTH113

    def _follow(self, parts: list[str]) -> str | None:
        path = str(self.base)
        for part in parts:
            names = [part] if part == ".." else self._listing(path).get(_folded(part), [])
            if len(names) > 1:
                names = [name for name in names if name == part] or [n for n in names if normal(n) == normal(part)]
            if len(names) != 1:
                return None
            path += os.sep + names[0]
        return path

    def _listing(self, folder: str) -> dict[str, list[str]]:
        if folder not in self._listings:
            listing = self._listings[folder] = {}
            try:
                for name in os.listdir(folder):  # noqa: PTH208
                    listing.setdefault(_folded(name), []).append(name)
            except OSError:
                pass  # each line that needed it is reported
        return self._listings[folder]


def _folded(name: str) -> str:
    return normal(name).casefold()
