"""A run's append-only lists of records: its log and its timeline.

Records are numbered and written with create-if-absent, so several processes can append without a gap, and their
clocks play no part in the order. A reader that has seen record n has missed none before it.

Keys count down, and sit in nested folders of 100. So the newest is the first key of a listing, and finding it costs
the same however many there are.
"""

import re
from functools import cached_property

from steptrain.errors import UnavailableError
from steptrain.runs.records import Record, RunFolder

END = "end"
# Names sort in the journal's order: the first release's, which start with a time, then these, then END.
_OLD = r"[0-9]{20}-[0-9a-z]{1,20}"
_NUMBERED = r"a[0-9]{8}"
NAME = rf"(?:{_OLD}|{_NUMBERED})"

_LAST_NUMBER = 10**8 - 1
_KEY = re.compile(r"([0-9]{2})/([0-9]{2})/([0-9]{2})/([0-9]{2})\.json")


class Journal:
    """Reads see the journal as it was at the first of them, so make one for each request.

    `old_folder` is where the first release kept these records, named by time. They come before the numbered ones.
    """

    def __init__(self, run: RunFolder, folder: str, old_folder: str | None = None) -> None:
        self._run = run
        self._folder = folder
        self._old_folder = old_folder
        self._listings: dict[str, dict[str, int]] = {}

    def append(self, record: Record) -> None:
        last = self._run.appended.get(self._folder)
        if last is not None and last < _LAST_NUMBER and self._create(last + 1, record):
            return
        number = self._find_newest() + 1
        while number <= _LAST_NUMBER:
            if self._create(number, record):
                return
            number += 1
        raise UnavailableError(f"{self._run.prefix}{self._folder}/ is full: it holds {_LAST_NUMBER:,} records")

    @cached_property
    def count(self) -> int:
        """How many numbered records were written."""
        return self._find_newest()

    def old_names(self) -> list[str]:
        names = self._sizes(self._old_folder) if self._old_folder else {}
        return [name for name in names if re.fullmatch(_OLD, name)]

    def after(self, name: str, limit: int) -> list[str]:
        """The first `limit` names after `name`, which is empty for the start."""
        number = _number(name)
        old = [each for each in self.old_names() if each > name] if number is None else []
        return [*old, *map(_name, range((number or 0) + 1, self.count + 1)[:limit])][:limit]

    def before(self, name: str, limit: int) -> list[str]:
        """The last `limit` names before `name`, which may be END."""
        stop = self.count + 1 if name == END else min(_number(name) or 0, self.count + 1)
        numbered = list(map(_name, range(1, stop)[-limit:]))
        old = [each for each in self.old_names() if each < name] if len(numbered) < limit else []
        return [*old, *numbered][-limit:]

    def cursor_after(self, name: str) -> str:
        """The name to pass to `after` next. Past the last old record it is one that needs no listing of them."""
        if _number(name) is None and not any(each > name for each in self.old_names()):
            return _name(0)
        return name

    def size(self, name: str) -> int:
        """A record's stored bytes, or 0 if it is missing."""
        folder, _, file = self.path(name).rpartition("/")
        return self._sizes(folder).get(file, 0)

    def path(self, name: str) -> str:
        """The record's name within the run's folder."""
        if (number := _number(name)) is None:
            return f"{self._old_folder}/{name}"
        return "/".join([self._folder, *re.findall("..", f"{_LAST_NUMBER - number:08}")])

    def _create(self, number: int, record: Record) -> bool:
        if created := self._run.create(self.path(_name(number)), record):
            self._run.appended[self._folder] = number
        return created

    def _find_newest(self) -> int:
        prefix, cursor = f"{self._run.prefix}{self._folder}/", None
        while True:
            page = self._run.store.page(prefix, 1, cursor)
            if page.keys and (digits := _KEY.fullmatch(page.keys[0].removeprefix(prefix))):
                return _LAST_NUMBER - int("".join(digits.groups()))
            if (cursor := page.cursor) is None:
                return 0

    def _sizes(self, folder: str) -> dict[str, int]:
        if folder not in self._listings:
            self._listings[folder] = {name: entry.size for name, entry in self._run.listed(folder).items()}
        return self._listings[folder]


def _name(number: int) -> str:
    return f"a{number:08}"


def _number(name: str) -> int | None:
    return int(name[1:]) if re.fullmatch(_NUMBERED, name) else None
