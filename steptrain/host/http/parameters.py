"""The management API's query parameters, parsed. As on Azure, their names and values ignore case."""

import base64
import math
from collections.abc import Mapping
from datetime import UTC, datetime

from steptrain.errors import InputError
from steptrain.host.engine.history import Status
from steptrain.host.engine.queries import Filter

_DEFAULT_PAGE_SIZE = 100
_LARGEST_PAGE_SIZE = 1000
_STATUSES = {status.lower(): status for status in Status}


class Parameters:
    def __init__(self, query: Mapping[str, str]) -> None:
        self._values = {name.lower(): value for name, value in query.items()}

    def text(self, name: str) -> str | None:
        return self._values.get(name.lower()) or None

    def flag(self, name: str, *, default: bool = False) -> bool:
        text = (self.text(name) or str(default)).lower()
        if text not in ("true", "false"):
            raise self._refusal(name, "true or false")
        return text == "true"

    def seconds(self, name: str) -> float | None:
        if (text := self.text(name)) is None:
            return None
        try:
            seconds = float(text)
        except ValueError:
            seconds = math.nan
        if not 0 <= seconds < math.inf:
            raise self._refusal(name, "a number of seconds")
        return seconds

    def page_size(self) -> int:
        try:
            size = int(self.text("top") or _DEFAULT_PAGE_SIZE)
        except ValueError:
            size = 0
        if size < 1:
            raise self._refusal("top", "a whole number above 0")
        return min(size, _LARGEST_PAGE_SIZE)

    def filter(self) -> Filter:
        names = [name.strip().lower() for name in (self.text("runtimeStatus") or "").split(",") if name.strip()]
        if not _STATUSES.keys() >= set(names):
            raise self._refusal("runtimeStatus", f"a list out of {', '.join(Status)}")
        prefix = self.text("instanceIdPrefix") or ""
        if not prefix.isprintable():
            raise self._refusal("instanceIdPrefix", "printable")
        statuses = frozenset(_STATUSES[name] for name in names)
        return Filter(self._time("createdTimeFrom"), self._time("createdTimeTo"), statuses, prefix)

    def _time(self, name: str) -> float | None:
        if (text := self.text(name)) is None:
            return None
        # On Linux the SDK writes datetime.min, the usual "since ever", with a year of one digit.
        year, dash, rest = text.partition("-")
        try:
            moment = datetime.fromisoformat(year.zfill(4) + dash + rest)
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        except (ValueError, OverflowError):
            raise self._refusal(name, "an ISO 8601 time such as 2030-01-31T12:00:00Z") from None

    def _refusal(self, name: str, expected: str) -> InputError:
        return InputError(f"{name} must be {expected}, not {self.text(name)!r}", field=name)


def continuation_token(last_id: str) -> str:
    return base64.b64encode(last_id.encode()).decode()


def id_in_token(token: str) -> str:
    try:
        return base64.b64decode(token, validate=True).decode()
    except ValueError:
        raise InputError("the continuation token is not one that this host gave out") from None
