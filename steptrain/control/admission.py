"""The checks of a spec before a run is made or changed: the host allows it, and all that it names is uploaded."""

import re
from collections.abc import Iterable

from steptrain.errors import DamagedError, InputError, NewerFormatError
from steptrain.executors.remote.backend import open_backend
from steptrain.runs.records import in_parallel
from steptrain.settings import Settings
from steptrain.spec import Spec, parse_spec
from steptrain.spec.materials import BUILTIN_DATA, is_reference, split_entry
from steptrain.spec.validation import SchemaError, field_error, suggestion
from steptrain.steps import limits
from steptrain.steps.limits import check_allowed
from steptrain.store import Store
from steptrain.uploads.bundles import CODE_LIMITS, FILE_LIMITS, WEIGHTS_FILE, Bundle
from steptrain.uploads.chunks import Fetch, Manifest, chunk_key, hold, read_manifest, store_fetch


def parse_posted(body: object) -> Spec:
    """Parse a spec for a new run. If it is refused anyway, an unknown name of data is among its problems."""
    try:
        return parse_spec(body)
    except SchemaError as error:
        match body:
            case {"data": str(name) | {"source": str(name)}} if not (name in BUILTIN_DATA or is_reference(name)):
                if "data.source" not in error.fields:
                    unknown = _not_uploaded("data.source", name)
                    raise SchemaError(f"{error.message}\n{unknown.message}", field=error.field) from None
        raise


def admit(spec: Spec, settings: Settings) -> None:
    check_allowed(spec, settings)
    limits.check_ceiling(spec, settings)
    check_uploaded(settings.store, spec)
    if spec.resources.is_remote:
        open_backend(spec.resources.executor, settings).check(spec.resources)


def check_uploaded(store: Store, spec: Spec) -> None:
    """Raise InputError for a local path, or an upload that is absent, incomplete or of the wrong kind.

    What passes is safe from garbage collection for a day, which gives the caller time to record the run.
    """
    for field, text in spec.local_paths().items():
        raise _not_uploaded(field, text)
    uploads = spec.uploads()
    if uploads:
        hold(store, set(uploads.values()))
    for field, reference in uploads.items():
        try:
            manifest = _read(field, reference, spec, store_fetch(store, cached=False))
            if absent := _absent(store, manifest.chunks):
                raise InputError(f"the upload lacks {len(absent):,} of its chunks. Upload the same files again")
        except (DamagedError, NewerFormatError) as error:
            raise field_error(field, f"{error.message}") from None
        except InputError as error:
            at = error.field or field
            raise type(error)(f"{at}: {error.message}", field=at) from None


def _not_uploaded(field: str, text: str) -> InputError:
    if field == "data.source" and re.fullmatch(r"[\w -]+", text):  # a name, not a path
        hint = suggestion(text, list(BUILTIN_DATA), f"Choose from {', '.join(BUILTIN_DATA)}, or use `steptrain run`.")
        return field_error(field, f"{text[:200]!r} is not built in, and a host opens no paths. {hint}")
    remedy = "Start the run with `steptrain run` or Client.start, or post what Client.upload returns"
    return field_error(field, f"{text[:200]!r} is not built in and not an upload, and a host opens no paths. {remedy}")


def _read(field: str, reference: str, spec: Spec, fetch: Fetch) -> Manifest:
    if field.startswith("data."):
        return _read_data(field, reference, fetch)
    bundle = read_manifest(Bundle, reference, fetch)
    bundle.check(CODE_LIMITS if field == "code" else FILE_LIMITS)
    paths = {member.path for member in bundle.files}
    if bundle.single and not field.startswith("files."):
        raise InputError("the upload is a single file, and must be a folder")
    if field == "model.weights" and WEIGHTS_FILE not in paths:
        raise InputError(f"the upload holds no {WEIGHTS_FILE}")
    for entry_field, name in spec.entries.items() if field == "code" else ():
        if (entry := split_entry(name)) and entry[0] not in paths:
            raise InputError(f"{entry[0][:200]} is not in the uploaded code", field=entry_field)
    return bundle


def _read_data(field: str, reference: str, fetch: Fetch) -> Manifest:
    from steptrain.data.packed import PackedData  # loads numpy, which the worker otherwise does without

    if field != "data.source":
        raise InputError("a split is packed together with data.source, and is no upload of its own")
    data = read_manifest(PackedData, reference, fetch)
    shards = {shard.chunk for split in data.splits.values() for shard in split.shards}
    if "train" not in data.splits or not shards <= set(data.chunks):
        raise InputError("the upload must have a train split, and list every shard among its chunks")
    return data


def _absent(store: Store, digests: Iterable[str]) -> set[str]:
    """Find missing chunks by listing, since reading a large data set would outlast the request."""
    keys = set(map(chunk_key, digests))
    listings = in_parallel(store.entries, {key.rpartition("/")[0] + "/" for key in keys})
    return keys - {entry.key for entries in listings for entry in entries}
