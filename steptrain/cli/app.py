"""The list of commands, and the mapping from exceptions to messages and exit codes."""

import logging
import traceback
from collections.abc import Callable
from typing import Annotated

import typer

import steptrain
from steptrain.cli import data, hosts, results, runs, training
from steptrain.cli.output import INTERRUPTED, output
from steptrain.embedded.serving import Terminated, exit_normally_on_signals
from steptrain.errors import InputError, SteptrainError

_COMMANDS: dict[str, list[Callable[..., object]]] = {
    "Train": [training.run, training.verify, training.wait, training.resume, training.extend, training.fork],
    "Inspect": [runs.list_runs, runs.show, runs.compare, runs.logs, runs.checkpoints],
    "Use": [results.export, results.predict, results.eval_run, results.track],
    "Control": [runs.pause, runs.cancel, runs.delete, runs.gc],
    "Hosts": [hosts.serve, hosts.stop, hosts.login, hosts.doctor],
}


def run_command(arguments: list[str]) -> int:
    # Checked here, because a mistake in the other arguments must be reported as JSON too.
    output.prepare(as_json="--json" in arguments)
    exit_normally_on_signals()
    try:
        code: int = _build_app()(arguments or ["--help"], prog_name="steptrain", standalone_mode=False) or 0
    except SteptrainError as error:
        code = output.fail(error)
    except typer.TyperException as error:
        command = getattr(getattr(error, "ctx", None), "command_path", "steptrain")
        code = output.fail(InputError(f"{error.format_message()} (see `{command} --help`)"))
    except (KeyboardInterrupt, typer.Abort):
        code = INTERRUPTED
    except Terminated as signalled:
        code = signalled.exit_code
    except Exception as error:
        code = output.fail(_unexpected(error))
    if code > 128:
        output.result({"error": {"code": "interrupted", "message": "Interrupted.", "field": None}})
    return code


def _build_app() -> typer.Typer:
    app = typer.Typer(
        add_completion=False, pretty_exceptions_enable=False, context_settings={"help_option_names": ["-h", "--help"]}
    )
    app.callback()(_root)
    for panel, commands in _COMMANDS.items():
        for command in commands:
            app.command(command.__name__.partition("_")[0], rich_help_panel=panel)(command)
    app.add_typer(data.commands, name="data", rich_help_panel="Inspect")
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        output.result(steptrain.__version__, f"steptrain {steptrain.__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Train PyTorch models on machines that can vanish at any moment.

    To try it: steptrain run --set data=mnist-sample
    """


def _unexpected(error: Exception) -> SteptrainError:
    if isinstance(error, OSError):
        return SteptrainError(str(error))
    if logging.root.handlers:  # this process is a host, and has a log
        logging.getLogger(__name__).error("The command failed", exc_info=error)
    place = traceback.extract_tb(error.__traceback__)[-1]
    return SteptrainError(f"unexpected {type(error).__name__} at {place.filename}:{place.lineno}: {error}")
