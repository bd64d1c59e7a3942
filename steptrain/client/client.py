"""The Client: starting runs and looking them up."""

import builtins

from steptrain.client.connection import ApiCall, Json, connect
from steptrain.client.remote import Remote
from steptrain.client.run import Run, fetch_run, start_run
from steptrain.client.source import GivenSpec, SpecSource
from steptrain.embedded.launcher import NoHomeError
from steptrain.runs.catalog import check_run_id, new_run_id
from steptrain.spec.document import field_error

_PAGE_SIZE = 200  # the most that the API gives


class Client:
    """Starts and finds runs on one host.

    The host is `host`, else STEPTRAIN_HOST, else the one saved by `steptrain login`. With none of those, or
    with "embedded", it is the embedded host, which is started in the background when a call needs it.
    """

    def __init__(self, host: str | None = None, key: str | None = None) -> None:
        self._connection = connect(host, key)

    def __repr__(self) -> str:
        target = self._connection.target
        return f"<steptrain.Client {target.url if isinstance(target, Remote) else target.home.path}>"

    def start(self, spec: GivenSpec = None, id: str | None = None) -> Run:
        """Upload what a spec or a spec file names, start a run, and return without waiting for it.

        Repeating a start with the same id and spec returns the existing run.
        """
        return start_run(self._connection, SpecSource.of(spec), new_run_id() if id is None else check_run_id(id))

    def upload(self, spec: GivenSpec) -> Json:
        """Upload the code, files, weights and data that a spec names, and return it with references instead."""
        return SpecSource.of(spec).upload(self._connection)

    def get(self, id: str) -> Run:
        return fetch_run(self._connection, id)

    def list(self, limit: int | None = None) -> builtins.list[Run]:
        """All runs, or the first `limit`, newest first."""
        if limit is not None and limit < 1:
            raise field_error("limit", f"must be 1 or more, not {limit}")
        runs: builtins.list[Run] = []
        cursor = None
        while True:
            size = _PAGE_SIZE if limit is None else min(_PAGE_SIZE, limit - len(runs))
            try:
                page = self._connection.send(
                    ApiCall("GET", "runs", ("runs", "next"), {"limit": size, "cursor": cursor})
                )
            except NoHomeError:
                return []
            runs += (Run(self._connection, run) for run in page["runs"])
            cursor = page["next"]
            if cursor is None or len(runs) == limit:
                return runs
