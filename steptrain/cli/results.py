"""The commands that use a run's result: export, predict, eval and track."""

import contextlib
import csv
import itertools
import json
import os
import secrets
import sys
import tempfile
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Annotated

import typer
from rich.cells import cell_len, set_cell_size

from steptrain.cli import formatting
from steptrain.cli.options import AsJson, Host, Key, RunId
from steptrain.cli.output import output
from steptrain.client import Client, results
from steptrain.client.connection import Json, connect
from steptrain.client.display import TaskLine, one_line
from steptrain.client.upload.paths import shown
from steptrain.data.names import plural
from steptrain.errors import InputError
from steptrain.runs.catalog import check_run_id
from steptrain.system.files import DRAFT_PREFIX, when_not_busy

_KEYS = ("input", "label", "confidence")
_FORMAT_HELP = "For the model safetensors, pt or onnx; for the metrics csv or tensorboard. Default: by the suffix."
_OUTPUT_HELP = "Where to write. FOLDER/ gets only what the recipe's export writes, or tensorboard's files."
_FORMULA_MARKS = ("=", "+", "-", "@")

Checkpoint = Annotated[str, typer.Option(metavar="latest|best|ID", help="The checkpoint whose weights are used.")]


def export(
    id: RunId,
    file: Annotated[str, typer.Option("--output", "-o", metavar="FILE", help=_OUTPUT_HELP)],
    checkpoint: Checkpoint = "latest",
    format: Annotated[str | None, typer.Option(metavar="NAME", help=_FORMAT_HELP)] = None,
    host: Host = None,
    key: Key = None,
    as_json: AsJson = False,
) -> None:
    """Write a run's model or its metrics to a file that needs no steptrain."""
    with _prints_on_stderr():
        exported = results.export(connect(host, key), check_run_id(id), file, checkpoint, format)
    what = f"checkpoint {exported['checkpoint']}" if "checkpoint" in exported else "the metrics"
    output.note(f"Exported {what} of run {id}.")
    output.result(exported, *(shown(Path(name)) for name in exported["files"]))


def track(id: RunId, host: Host = None, key: Key = None, as_json: AsJson = False) -> None:
    """Send a run's missing data to the host's MLflow server."""
    link = Client(host, key).get(id).track()
    output.result(link, f"Run {id} is MLflow's run {link['mlflow_run_id']}, in experiment {link['experiment_id']}.")


def predict(
    id: RunId,
    paths: Annotated[
        list[Path] | None, typer.Argument(metavar="PATH...", help="Images, folders, a table, or what the recipe reads.")
    ] = None,
    checkpoint: Checkpoint = "latest",
    file: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE.csv", help="Write CSV in place of the table.")
    ] = None,
    host: Host = None,
    key: Key = None,
    as_json: AsJson = False,
) -> None:
    """Predict on new inputs with a run's model, or with its recipe's predict."""
    paths = paths or []
    if file is not None:
        _check_csv_target(file, paths)
    with tempfile.TemporaryFile("w+", encoding="ascii") as spool:
        predictions = Predictions(spool)
        rows = results.predict(connect(host, key), check_run_id(id), paths, checkpoint)
        with _prints_on_stderr(), TaskLine() as line, contextlib.closing(rows):
            for prediction in rows:
                predictions.add(prediction)
                line.show(f"Predicting: {predictions.count:,} so far", predictions.count, None)
        if not predictions.count:
            raise InputError(
                f"there is nothing to predict on in {', '.join(map(str, paths)) or 'no files'}", field="input"
            )
        if file is not None:
            predictions.write_csv(file)
            output.note(f"Wrote {plural(predictions.count, 'prediction')} to {file}.")
        if as_json or file is None:
            output.long_result(predictions.as_json() if as_json else predictions.as_text())


def eval_run(
    id: RunId,
    checkpoint: Checkpoint = "latest",
    data: Annotated[
        str | None, typer.Option(metavar="PATH", help="Labelled data to score. Default: the run's own.")
    ] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="files.NAME=PATH", help="Replace one of a recipe's files. Repeatable."),
    ] = None,
    host: Host = None,
    key: Key = None,
    as_json: AsJson = False,
) -> None:
    """Score a run's checkpoint on this machine, without making a run."""
    files = {}
    for assignment in assignments or []:
        name, _, path = assignment.partition("=")
        if not name.startswith("files."):
            raise InputError(f"--set: eval can change only files.NAME=PATH, not {name}. For data, use --data PATH")
        files[name.removeprefix("files.")] = path
    with _prints_on_stderr():
        scored = results.evaluate(connect(host, key), check_run_id(id), checkpoint, data, files)
    output.result(scored, *formatting.evaluation(scored))


def _check_csv_target(file: Path, inputs: list[Path]) -> None:
    if file.suffix.lower() != ".csv" or file.is_dir():
        raise InputError(f"--output: {file} must be a file that ends in .csv", field="output")
    if file.exists() and any(path.exists() and file.samefile(path) for path in inputs):
        raise InputError(f"--output: {file} is one of the inputs, and would be overwritten", field="output")


@contextlib.contextmanager
def _prints_on_stderr() -> Iterator[None]:
    """Send what the run's own code prints to stderr. The file descriptor is redirected too, for subprocesses."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)


class Predictions:
    """Predictions, spooled to disk so that memory stays flat and a failure prints none of them."""

    def __init__(self, spool: IO[str]) -> None:
        self.count, self._spool = 0, spool
        self._widths = [len(key) for key in _KEYS[:2]]
        self._columns: dict[str, None] = {}
        self._are_labels = True

    def add(self, row: Json) -> None:
        self.count += 1
        self._columns |= dict.fromkeys(row)
        confidence = row.get("confidence")
        self._are_labels &= tuple(row) == _KEYS and isinstance(confidence, float) and 0 <= confidence <= 1
        if self._are_labels:
            cells = zip(self._widths, row.values(), strict=False)
            self._widths = [max(width, cell_len(one_line(cell))) for width, cell in cells]
        self._spool.write(json.dumps(row) + "\n")

    def as_json(self) -> Iterator[str]:
        yield "["
        for number, row in enumerate(self._rows()):
            yield f"{',' if number else ''}\n  {json.dumps(row)}"
        yield "\n]\n"

    def as_text(self) -> Iterator[str]:
        """A table of labels, or one dict on each line. A rich Table would hold every row in memory."""
        if not self._are_labels:
            yield from (one_line(json.dumps(row, ensure_ascii=False)) + "\n" for row in self._rows())
            return
        rows = ((one_line(row["input"]), one_line(row["label"]), f"{row['confidence']:.1%}") for row in self._rows())
        for *cells, last in itertools.chain([tuple(map(str.upper, _KEYS))], rows):
            yield "  ".join([*map(set_cell_size, cells, self._widths), last]) + "\n"

    def write_csv(self, file: Path) -> None:
        draft = file.with_name(f"{DRAFT_PREFIX}{secrets.token_hex(8)}")
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            # Without the byte order mark, Excel reads names in the machine's legacy encoding.
            with draft.open("x", encoding="utf-8-sig", errors="backslashreplace", newline="") as sink:
                csv.writer(sink).writerow(map(_escape_for_spreadsheet, self._columns))
                # Quoted, or a spreadsheet that splits at semicolons would start a new cell inside a name.
                csv.writer(sink, quoting=csv.QUOTE_NONNUMERIC).writerows(
                    [_escape_for_spreadsheet(row.get(key)) for key in self._columns] for row in self._rows()
                )
            when_not_busy(lambda: draft.replace(file))
        except OSError as error:
            raise InputError(f"--output: {file} cannot be written: {error.strerror}", field="output") from None
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()

    def _rows(self) -> Iterator[Json]:
        self._spool.seek(0)
        return map(json.loads, self._spool)


def _escape_for_spreadsheet(cell: object) -> object:
    """Put an apostrophe before text that a spreadsheet would take for a formula or a number."""
    if isinstance(cell, list | dict):
        return json.dumps(cell, ensure_ascii=False)
    if not isinstance(cell, str):
        return cell
    plain = unicodedata.normalize("NFKC", cell).strip()  # full-width marks start a formula too
    is_numeral = any(map(str.isdigit, plain)) and not plain.strip("0123456789.,:/-+eE% ")
    return f"'{cell}" if is_numeral or plain.startswith(_FORMULA_MARKS) or cell.startswith(("\t", "\r")) else cell
