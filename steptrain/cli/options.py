"""The arguments that several commands share."""

from typing import Annotated

import typer

RunId = Annotated[str, typer.Argument(metavar="ID", help="The run's id.", show_default=False)]
NewId = Annotated[
    str | None, typer.Option("--id", metavar="ID", help="An id for the new run, instead of a random one.")
]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a key of the spec: optimizer.lr=0.01. Repeatable."),
]
Detach = Annotated[bool, typer.Option("--detach", "-d", help="Return at once, and train in the background.")]
Host = Annotated[
    str | None,
    typer.Option(
        "--host",
        metavar="URL",
        help="A running host, or 'embedded'. Default: STEPTRAIN_HOST, else the saved login, else embedded.",
    ),
]
Key = Annotated[
    str | None, typer.Option("--key", metavar="KEY", help="The host's key. Default: STEPTRAIN_KEY, else the saved one.")
]
# `run_command` has acted on this before any command is called.
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON value on stdout.")]
