"""Moving chunks to and from a host."""

from collections.abc import Callable
from typing import TypeVar

from steptrain.client.connection import ApiCall, Connection, retrying
from steptrain.embedded.launcher import Need
from steptrain.errors import DamagedError, UnavailableError
from steptrain.runs.records import sha256
from steptrain.uploads.chunks import MAX_ASKED, MAX_CHUNK_BYTES

T = TypeVar("T")

_ANSWER_SECONDS = 120
_RETRY_DELAYS_SECONDS = (0.5, 1, 2, 4, 8, 15, 30)


class Transfer:
    """Uploads only the chunks that the store lacks, which also resumes an interrupted upload.

    Chunks are buffered until there are enough to ask about in one call, so the host is not called, or started,
    before there is something to send. `flush` sends the rest.
    """

    def __init__(self, connection: Connection) -> None:
        self.sent_bytes = 0
        self._connection = connection
        self._waiting: dict[str, bytes] = {}
        self._answered = False

    def put(self, data: bytes) -> str:
        digest = sha256(data)
        self._waiting[digest] = data
        if len(self._waiting) == MAX_ASKED or sum(map(len, self._waiting.values())) >= MAX_CHUNK_BYTES:
            self.flush()
        return digest

    def flush(self) -> None:
        waiting, self._waiting = self._waiting, {}
        if not waiting:
            return
        question = _call("POST", "missing", ("missing",), {"chunks": list(waiting)})
        missing = self.with_retries(self._connection.send, question)["missing"]
        for digest, data in waiting.items():
            if digest in missing:
                self.with_retries(self._connection.send, _call("PUT", digest, ("hash",), data))
                self.sent_bytes += len(data)

    def fetch(self, digest: str) -> bytes:
        call = ApiCall("GET", f"uploads/{digest}", (), answer_seconds=_ANSWER_SECONDS)
        data = self.with_retries(self._connection.download, call)
        if sha256(data) != digest:
            raise DamagedError(f"the upload {digest[:12]} was damaged on its way here. Try again")
        return data

    def with_retries(self, send: Callable[[ApiCall], T], call: ApiCall) -> T:
        """Retry through an outage, unless the host has never responded: then the address is more likely wrong."""
        answer = retrying(UnavailableError, _RETRY_DELAYS_SECONDS)(send, call) if self._answered else send(call)
        self._answered = True
        return answer


def _call(method: str, path: str, expect: tuple[str, ...], body: dict[str, list[str]] | bytes) -> ApiCall:
    return ApiCall(method, f"uploads/{path}", expect, body=body, need=Need.NEW_RUN, answer_seconds=_ANSWER_SECONDS)
