"""The commands that inspect data. They need no host."""

from pathlib import Path
from typing import Annotated

import typer

from steptrain.cli.options import AsJson, Assignments
from steptrain.errors import InputError
from steptrain.spec import merge, parse_spec
from steptrain.spec.files import apply_assignments

commands = typer.Typer(help="Inspect data before training on it.")


@commands.command()
def inspect(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A folder, a file, or a built-in data set's name.")],
    assignments: Assignments = None,
    sheet: Annotated[
        Path | None, typer.Option(metavar="FILE.png", help="Draw some training images of each class.")
    ] = None,
    maps: Annotated[
        Path | None, typer.Option("--write-maps", metavar="FOLDER", help="Write each split as a map file.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Read and check all of a data set, and show its splits, classes and counts."""
    # Imported here, so that the other commands do not wait for NumPy and Pillow.
    from steptrain.cli.inspection import report

    spec = parse_spec(merge(apply_assignments({}, assignments or []), {"data": {"source": path}}))
    if sheet and sheet.suffix.lower() != ".png":
        raise InputError(f"--sheet: {sheet} must end in .png", field="sheet")
    report(path, spec, sheet, maps)
