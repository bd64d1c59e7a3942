"""`steptrain verify`: train a few batches uncut, then cut across new processes, and compare them batch by batch.

It all happens on this machine, in a temporary store. No host takes part.
"""

import os
import tempfile
import time
from pathlib import Path

from steptrain.client.connection import Json, Transfer
from steptrain.client.display import TaskLine
from steptrain.client.source import SpecSource
from steptrain.errors import InputError, SteptrainError
from steptrain.executors.local.pool import StepProcess
from steptrain.runs import exactness
from steptrain.runs.records import sha256
from steptrain.settings import ALLOW_CODE, SECRETS
from steptrain.spec import Spec, parse_spec
from steptrain.spec.validation import field_error
from steptrain.steps.payloads import Rehearsal, VerifyRequest
from steptrain.store import FolderStore
from steptrain.uploads.chunks import chunk_key, store_fetch

_MAX_BATCHES = 10_000
_EXIT_SECONDS = 20
_STATES = ("model_state", "optimizer_state")
_UNCUT = "Two runs differ even without a cut, so the code draws on something that is not seeded, such as the clock."


class _IntoFolder(Transfer):
    def __init__(self, store: FolderStore) -> None:
        self.sent_bytes, self._store = 0, store

    def put(self, data: bytes) -> str:
        self._store.write(chunk_key(digest := sha256(data)), data)
        return digest

    def flush(self) -> None:
        pass

    def fetch(self, digest: str) -> bytes:
        return store_fetch(self._store)(digest)

    def describe_sent(self, before_bytes: int) -> str:
        return "kept on this machine"


def verify(source: SpecSource, batches: int) -> Json:
    if not 2 <= batches <= _MAX_BATCHES:
        raise field_error("batches", f"must be from 2 to {_MAX_BATCHES:,}, not {batches}")
    for field in parse_spec(source.anchored).uploads():
        raise field_error(field, "verify runs on this machine, and reads no host's uploads. Give the path instead")
    with tempfile.TemporaryDirectory(prefix="steptrain-verify-") as folder:
        transfer = _IntoFolder(FolderStore(Path(folder)))
        spec = parse_spec(source.upload_through(transfer))
        # The first epoch ends a little past halfway. The cuts fall inside it, at its end, and inside the next.
        epoch_batches = batches if (spec.length, spec.length_unit) == (1, "epochs") else batches // 2 + 1
        cuts = {2, epoch_batches, (epoch_batches + batches + 1) // 2} if batches > 2 else {1}
        ends = [*sorted(cut for cut in cuts if cut < batches), batches]
        request = VerifyRequest(
            spec=transfer.put(spec.model_dump_json().encode()), epoch_batches=epoch_batches, last_batch=batches
        )
        request_spec = request.read_spec(FolderStore(Path(folder)))  # of a search: its first trial
        with TaskLine() as line:
            line.show("Training without a cut", 0, len(ends) + 1)
            uncut = _train(request, request_spec, folder)
            parts: list[Rehearsal] = []
            for end in ends:
                line.show(f"Training up to batch {end} in a new process", len(parts) + 1, len(ends) + 1)
                parts.append(_train(request.model_copy(update={"last_batch": end}), request_spec, folder))
                if parts[-1].status == "done":
                    break
                request = request.model_copy(update={name: getattr(parts[-1], name) for name in _STATES})
    return _verdict(uncut, parts, spec)


def _train(request: VerifyRequest, spec: Spec, store: str) -> Rehearsal:
    settings = {"STEPTRAIN_STORE": store, ALLOW_CODE: "1", SECRETS: ",".join(spec.secrets)}
    process = StepProcess(arithmetic=spec.resources.arithmetic, environ=os.environ | settings)
    try:
        result = Rehearsal.model_validate(process.run(request, spec.project, spec.limits.stall_seconds)[0])
    finally:
        process.stop()
        process.wait(time.monotonic() + _EXIT_SECONDS)
    if error := result.error:
        details = "\n".join(filter(None, [error.message, (result.printed or "").strip(), error.traceback]))
        kind = InputError if error.code == InputError.code else SteptrainError
        raise kind(f"the code could not be verified, since it failed: {details.rstrip()}")
    return result


def _verdict(uncut: Rehearsal, parts: list[Rehearsal], spec: Spec) -> Json:
    warnings = [*uncut.warnings, *(warning for part in parts for warning in part.warnings)]
    if (workers := spec.resources.processes) > 1:
        warnings.append(f"This was checked with one worker, and the run will have {workers}.")
    batch, cause = _first_difference(uncut, parts)
    return {
        "exact": cause is None,
        "batches": uncut.witnesses[-1].batch,
        "cuts": [part.witnesses[-1].batch for part in parts[:-1]],
        "batch": batch,
        "cause": cause,
        "notes": uncut.notes,
        "warnings": list(dict.fromkeys(warnings)),
    }


def _first_difference(uncut: Rehearsal, parts: list[Rehearsal]) -> tuple[int | None, str | None]:
    expected = iter(uncut.witnesses)
    for part in parts:
        for seen in part.witnesses:
            if (wanted := next(expected, None)) is None:
                return seen.batch, "The cut run goes on where the uncut one has stopped."
            if cause := exactness.difference(wanted, seen):
                return seen.batch, f"{_UNCUT} {cause}" if part is parts[0] else cause
    if wanted := next(expected, None):
        return wanted.batch, "The cut run stops where the uncut one goes on."
    return None, None
