"""The commands about hosts rather than runs."""

import contextlib
import getpass
import logging
import os
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from steptrain.cli.options import AsJson
from steptrain.cli.output import output
from steptrain.client import remote
from steptrain.client.connection import ApiCall, Connection
from steptrain.client.remote import Remote
from steptrain.embedded import processes
from steptrain.embedded.home import Home
from steptrain.embedded.serving import Serving, Terminated
from steptrain.embedded.settings import host_settings
from steptrain.errors import ForbiddenError, InputError, SteptrainError


def serve(
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 takes any free port.")] = 7071,
    bind: Annotated[str, typer.Option(metavar="ADDRESS", help="Any address but loopback needs a key.")] = "127.0.0.1",
    key: Annotated[
        str | None,
        typer.Option("--key", metavar="KEY", help="The key that callers must send. Default: STEPTRAIN_KEY."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Run the embedded host in this terminal, until Ctrl-C or `stop`."""
    key = key or os.environ.get("STEPTRAIN_KEY")
    key = remote.check_key(key) if key else None
    if key is None and not remote.is_loopback(bind):
        raise InputError(
            f"--bind {bind}: other machines could reach this host, so it needs --key or STEPTRAIN_KEY.",
            field="key",
        )
    home = Home.from_environment()
    serving = _claim(home, bind, port, key)
    try:
        console = logging.StreamHandler()
        console.setLevel(logging.WARNING)
        logging.root.addHandler(console)
        url = serving.address.url
        output.result(
            {"url": url, "home": str(home.path), "pid": serving.address.pid},
            f"Serving {home.path} at {url}. Ctrl-C stops it.",
            f"Dashboard: {url}/api/dashboard",
            f"Start a run with: curl -X POST {url}/api/runs"
            + ("" if remote.is_loopback(bind) else " -H 'x-functions-key: KEY'"),
        )
        with contextlib.suppress(Terminated):  # this is how a service manager stops it, so exit with 0
            serving.run()
    finally:
        serving.close()


def _claim(home: Home, bind: str, port: int, key: str | None) -> Serving:
    settings = host_settings(home, os.environ, Path.cwd(), loopback=remote.is_loopback(bind))
    home.create()
    deadline = time.monotonic() + processes.PATIENCE_SECONDS
    while not (serving := Serving.claim(home, settings, lasting=True, will_train=True, bind=bind, port=port, key=key)):
        other = processes.find(home)
        if (other and not processes.retire_if_idle(home, other)) or time.monotonic() > deadline:
            where = f" at {other.address.url}, by process {other.address.pid}" if other else ""
            raise SteptrainError(f"{home.path} is already served{where}. End that with `steptrain stop`.")
        time.sleep(0.05)
    return serving


def stop(as_json: AsJson = False) -> None:
    """Stop the embedded host. Unfinished runs continue when it next starts."""
    home = Home.from_environment()
    stopped = processes.stop(home)
    message = f"Stopped the host of {home.path}." if stopped else f"No host is serving {home.path}."
    output.result({"stopped": stopped}, message)


def login(
    url: Annotated[str | None, typer.Argument(metavar="URL", help="Such as https://my-app.azurewebsites.net.")] = None,
    host: Annotated[str | None, typer.Option("--host", metavar="URL", help="The same as URL.")] = None,
    key: Annotated[
        str | None,
        typer.Option("--key", metavar="KEY", help="Default: STEPTRAIN_KEY, else asked for if it is needed."),
    ] = None,
    forget: Annotated[bool, typer.Option("--forget", help="Remove the saved host and key.")] = False,
    as_json: AsJson = False,
) -> None:
    """Save a host and its key for later commands."""
    if forget:
        forgotten = remote.forget_login()
        output.result({"forgotten": forgotten}, "Login forgotten." if forgotten else "No login was saved.")
        return
    url = url or host or os.environ.get("STEPTRAIN_HOST")
    if not url or url == remote.EMBEDDED:
        raise InputError("Name the host: steptrain login https://my-app.azurewebsites.net", field="host")
    url = remote.check_url(url)
    key = key or remote.environment_key(url)
    try:
        checked = _check_login(url, key)
    except ForbiddenError:
        if key or not (key := _ask_for_key(url)):
            raise
        checked = _check_login(url, key)
    remote.save_login(checked)
    output.result(
        {"host": url, "file": str(remote.login_file())},
        f"Commands now go to {url}. To undo that: steptrain login --forget",
        f"Dashboard: {url}/api/dashboard",
    )


def _check_login(url: str, key: str | None) -> Remote:
    candidate = Remote(url, remote.check_key(key) if key else None)
    Connection(candidate).send(ApiCall("GET", "runs", ("runs", "next"), {"limit": 1}))
    return candidate


def _ask_for_key(url: str) -> str:
    if sys.stdin.isatty():
        return getpass.getpass(f"Key for {url}: ", stream=sys.stderr).strip()
    return sys.stdin.readline().strip()
