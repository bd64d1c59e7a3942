"""Uploads everything that a spec names. All of it is checked before anything is sent."""

import os
import warnings
from collections.abc import Iterator
from pathlib import Path

from rich.filesize import decimal

from steptrain.client.connection import Json, Transfer
from steptrain.client.display import TaskLine
from steptrain.client.upload import weights
from steptrain.client.upload.paths import absolute, existing, reading, shown
from steptrain.client.upload.snapshot import LocalBundle, find_project, is_secret, take_snapshot
from steptrain.data.names import Shortlist, plural
from steptrain.data.options import PackOptions
from steptrain.embedded.home import Home
from steptrain.errors import DataError, InputError
from steptrain.spec import Spec, merge
from steptrain.spec.changes import nested
from steptrain.spec.materials import BUILTIN_DATA
from steptrain.spec.validation import field_error
from steptrain.uploads import bundles
from steptrain.uploads.bundles import FILE_LIMITS, Bundle, Content, WeightsPreprocessing
from steptrain.uploads.chunks import read_manifest


def upload(transfer: Transfer, spec: Spec, project: Path, earlier_code: str | None = None) -> Json:
    """Upload what an anchored spec names, and return the changes that make it the uploaded form.

    `project` is the default project folder. What `earlier_code` left out is left out of new code too.
    """
    local = spec.local_paths()
    paths = _check_paths(local, project)
    changes: Json = {} if spec.name else {"name": _name(spec, paths.get("data.source"))}
    checked = {key: _check_files(key, path) for key, path in paths.items() if key.startswith("files.")}
    if "code" in local or (spec.entries and not spec.code):
        with reading("code"):
            found = find_project(spec, project)
            before = read_manifest(Bundle, earlier_code, transfer.fetch).left_out if earlier_code else []
            elsewhere = [*paths.values(), *(found.folder / name for name in before)]
            if weights.FIELD in local:
                elsewhere += filter(Path.is_dir, [absolute(local[weights.FIELD], project)])
            checked["code"] = take_snapshot(found.folder, found.entry_files, elsewhere)
        for key, name in found.names.items():
            changes = merge(changes, nested(key.split("."), name))
    preprocessing = weights.preprocessing_of(spec, project)
    if weights.FIELD in local:
        checked[weights.FIELD] = LocalBundle(weights.weights_files(spec, project, preprocessing))
    with TaskLine() as line:
        if data := paths.get("data.source"):
            options = pack_options(spec, data.parent, preprocessing or _uploaded_preprocessing(spec, transfer))
            changes["data"] = {key: None for key in ("validation", "test") if f"data.{key}" in paths}
            changes["data"]["source"] = _send_data(data, options, transfer, line)
        for key, bundle in checked.items():
            changes = merge(changes, nested(key.split(".", 1), _send_bundle(key, bundle, transfer, line)))
    if "files" in changes:  # all of them, since this may replace a list
        changes["files"] = spec.files | changes["files"]
    return changes


def _check_paths(local: dict[str, str], folder: Path) -> dict[str, Path]:
    """Resolve the paths of data and files. All missing ones are reported in one error."""
    paths, errors = {}, []
    for key, text in local.items():
        try:
            if key.startswith(("data.", "files.")):
                other_names = BUILTIN_DATA if key == "data.source" else ()
                paths[key] = existing(key, absolute(text, folder), other_names, spec_folder=folder)
        except InputError as error:
            errors.append(error)
    if errors:
        raise InputError("\n".join(error.message for error in errors), field=errors[0].field)
    if "data.source" not in paths and (split := next((key for key in paths if key.startswith("data.")), None)):
        raise field_error(split, "the data is packed already. Give data.source as a path too")
    return paths


def _name(spec: Spec, data: Path | None) -> str:
    if data is None:
        return spec.run_name
    return f"{spec.run_name}-{data.name if data.is_dir() else Path(data.name.removesuffix('.gz')).stem}"


def _check_files(key: str, path: Path) -> LocalBundle:
    files: dict[str, Content] = {}
    size_bytes = 0
    try:
        with reading(key):
            single = not path.is_dir()
            for file in [path] if single else _walk(path, (Home.from_environment().path,)):
                if not file.is_file():
                    raise InputError(f"{shown(file)} is not a plain file, or is a link to nothing")
                files[file.name if single else file.relative_to(path).as_posix()] = file
                size_bytes += file.stat().st_size
                FILE_LIMITS.check(len(files), size_bytes)
        bundles.check_paths(files)
    except InputError as error:
        if error.field:
            raise
        raise type(error)(f"{key}: {shown(path)} cannot be uploaded: {error.message}", field=key) from None
    members = {part for name in files for part in (Path(name), *Path(name).parents[:-1]) if not single}
    secrets = {member for member in members if member.name == ".git" or is_secret(path / member)}
    if outermost := Shortlist(sorted(member.as_posix() for member in secrets if secrets.isdisjoint(member.parents))):
        warnings.warn(
            f"{key}: {shown(path)} is uploaded whole, with what may be secret: {outermost}. "
            "Anyone with the host's key can read it. To keep it private, move it out of the folder",
            stacklevel=1,
        )
    return LocalBundle(files, single)


def _walk(folder: Path, excluded: tuple[Path, ...]) -> Iterator[Path]:
    """Yield a folder's files. Links are followed, because a model in Hugging Face's cache consists of links."""
    if (real := folder.resolve()) in excluded:
        return
    with os.scandir(folder) as children:
        found = [(folder / child.name, child.is_dir()) for child in children]
    for path, is_folder in found:
        yield from _walk(path, (*excluded, real)) if is_folder else [path]


def _uploaded_preprocessing(spec: Spec, transfer: Transfer) -> WeightsPreprocessing | None:
    if (reference := spec.uploads().get(weights.FIELD)) is None:
        return None
    bundle = read_manifest(Bundle, reference, transfer.fetch)
    data = bundles.read_member(bundle, bundles.PREPROCESSING_FILE, transfer.fetch)
    return WeightsPreprocessing.model_validate_json(data) if data else None


def _send_data(path: Path, options: PackOptions, transfer: Transfer, line: TaskLine) -> str:
    from steptrain.data.packing.pack import pack  # loads numpy and Pillow

    name, before = shown(path), transfer.sent_bytes
    try:
        packed = pack(
            path, options, transfer.put, lambda phase, done, total: line.show(f"{phase} {name}: {done:,}", done, total)
        )
    except DataError as error:
        raise InputError(error.message, field=error.field or "data.source") from None
    reference = packed.put(transfer.put)
    transfer.flush()
    counts = ", ".join(f"{sum(split.per_class):,} {kind}" for kind, split in packed.splits.items())
    line.print(f"{name}: {counts}; {len(packed.form.classes):,} classes; {transfer.describe_sent(before)}.")
    return reference


def _send_bundle(key: str, bundle: LocalBundle, transfer: Transfer, line: TaskLine) -> str:
    done, before = 0, transfer.sent_bytes

    def advance(size_bytes: int) -> None:
        nonlocal done
        done += size_bytes
        line.show(f"Uploading {key}: {decimal(done)} of {decimal(total)}", done, total)

    with reading(key):
        total = sum(map(bundles.size_of, bundle.files.values()))
        reference = bundles.put_bundle(
            bundle.files, transfer.put, single=bundle.single, left_out=bundle.left_out, on_progress=advance
        )
    transfer.flush()
    line.print(f"{key}: {plural(len(bundle.files), 'file')}, {decimal(total)}; {transfer.describe_sent(before)}.")
    if bundle.notice:
        line.print(bundle.notice)
    return reference


def pack_options(spec: Spec, folder: Path, preprocessing: WeightsPreprocessing | None) -> PackOptions:
    """Return the options that a run of this spec packs its data with. Its paths are relative to `folder`."""

    def split(field: str, value: float | str | None) -> float | Path | None:
        return existing(field, absolute(value, folder)) if isinstance(value, str) else value

    data = spec.data
    return PackOptions(
        image_size=data.size or (preprocessing.image_size if preprocessing else None),
        default_image_size=spec.model.natural_size,
        channels=3 if preprocessing and len(preprocessing.mean) == 3 else None,
        crop_share=preprocessing.crop_share if preprocessing else 1.0,
        interpolation=preprocessing.interpolation if preprocessing else "bilinear",
        validation=split("data.validation", data.validation) or spec.validation_fraction,
        test=split("data.test", data.test),
        label_column=data.label_column,
        encoding=data.encoding,
        skip_bad=data.skip_bad,
    )
