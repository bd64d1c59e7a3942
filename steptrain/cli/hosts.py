"""The commands about hosts: serve, stop, login, and doctor, which checks a set-up and says how to fix it.

`doctor` starts no host, since that would resume runs.
"""

import contextlib
import getpass
import logging
import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from pydantic import ValidationError
from rich.text import Text

import steptrain
from steptrain.cli.options import AsJson, Host, Key
from steptrain.cli.output import FAILED, output
from steptrain.client import remote
from steptrain.client.connection import ApiCall, Connection
from steptrain.client.display import printable
from steptrain.client.remote import Remote
from steptrain.control.findings import Finding, Health
from steptrain.embedded import launcher
from steptrain.embedded.home import Home, HostSettings, host_settings
from steptrain.embedded.serving import Serving, Terminated
from steptrain.errors import DamagedError, ForbiddenError, InputError, SettingError, SteptrainError
from steptrain.system.network import is_loopback

_HEALTH_SECONDS = 240
_COLOURS = {"ok": "green", "warning": "yellow", "broken": "bold red", "skipped": "dim"}
# The checks that need a host with valid settings.
_ON_THE_HOST = ("store", "runs", "torch", "limits", "ray", "azureml")

_host = partial(Finding, check="host")
_key = partial(Finding, check="key")


def serve(
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 takes any free port.")] = 7071,
    bind: Annotated[str, typer.Option(metavar="ADDRESS", help="Any address but loopback needs a key.")] = "127.0.0.1",
    key: Annotated[
        str | None, typer.Option("--key", metavar="KEY", help="The key that callers must send. Default: STEPTRAIN_KEY.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Run the embedded host in this terminal, until Ctrl-C or `stop`."""
    key = key or os.environ.get("STEPTRAIN_KEY")
    key = remote.check_key(key) if key else None
    if key is None and not is_loopback(bind):
        raise InputError(
            f"--bind {bind}: other machines could reach this host, so it needs --key or STEPTRAIN_KEY.", field="key"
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
            + ("" if is_loopback(bind) else " -H 'x-functions-key: KEY'"),
        )
        if key and is_loopback(bind):
            output.warn("On loopback only uploads need the key. Any program here can read and control runs without it.")
        with contextlib.suppress(Terminated):  # this is how a service manager stops it, so exit with 0
            serving.run()
    finally:
        serving.close()


def _claim(home: Home, bind: str, port: int, key: str | None) -> Serving:
    settings = host_settings(home, os.environ, Path.cwd(), loopback=is_loopback(bind))
    home.create()
    deadline = time.monotonic() + launcher.PATIENCE_SECONDS
    while not (serving := Serving.claim(home, settings, lasting=True, will_train=True, bind=bind, port=port, key=key)):
        other = launcher.find(home)
        if (other and not launcher.retire_if_idle(home, other)) or time.monotonic() > deadline:
            where = f" at {other.address.url}, by process {other.address.pid}" if other else ""
            raise SteptrainError(f"{home.path} is already served{where}. End that with `steptrain stop`.")
        time.sleep(0.05)
    return serving


def stop(as_json: AsJson = False) -> None:
    """Stop the embedded host. Unfinished runs continue when it next starts."""
    home = Home.from_environment()
    stopped = launcher.stop(home)
    message = f"Stopped the host of {home.path}." if stopped else f"No host is serving {home.path}."
    output.result({"stopped": stopped}, message)


def login(
    url: Annotated[str | None, typer.Argument(metavar="URL", help="Such as https://my-app.azurewebsites.net.")] = None,
    host: Annotated[str | None, typer.Option("--host", metavar="URL", help="The same as URL.")] = None,
    key: Annotated[
        str | None, typer.Option("--key", metavar="KEY", help="Default: STEPTRAIN_KEY, else asked for if it is needed.")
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


def doctor(
    repair: Annotated[bool, typer.Option("--repair", help="Rebuild the lost records that follow from others.")] = False,
    host: Host = None,
    key: Key = None,
    as_json: AsJson = False,
) -> None:
    """Check the host, key, store, runs, torch, limits and executors, and say how to fix them."""
    try:
        chosen = remote.choose_remote(host, key)
    except SettingError as error:
        findings = [_host(status="broken", detail=error.message, remedy="Or name a host with --host.")]
    else:
        findings = _examine_remote(chosen, repair) if chosen else _examine_embedded(repair)
    made = {finding.check for finding in findings}
    findings += [
        Finding(check=name, status="skipped", detail="Not checked until the above is fixed.")
        for name in ("key", *_ON_THE_HOST)
        if name not in made
    ]
    healthy = all(finding.status != "broken" for finding in findings)
    output.result({"ok": healthy, "findings": [finding.model_dump() for finding in findings]}, *map(_lines, findings))
    if not healthy:
        raise typer.Exit(FAILED)


def _lines(finding: Finding) -> Text:
    remedy = f"\n{'':18}{printable(finding.remedy)}" if finding.remedy else ""
    rest = f"{printable(finding.check):9}{printable(finding.detail)}{remedy}"
    return Text.assemble((f"{finding.status:9}", _COLOURS[finding.status]), rest)


def _examine_remote(host: Remote, repair: bool) -> list[Finding]:
    connection = Connection(host)
    reachable = _host(status="ok", detail=f"{host.url} answers.")
    try:
        method, path = ("POST", "repair") if repair else ("GET", "health")
        call = ApiCall(method, path, ("version", "findings"), timeout_seconds=_HEALTH_SECONDS)
        health = Health.model_validate(connection.send(call))
    except ForbiddenError as error:
        return [reachable, _refused(error)]
    except SettingError as error:
        return [reachable, _bad_setting(error, "on the host")]
    except (SteptrainError, ValidationError) as error:
        detail = error.message if isinstance(error, SteptrainError) else f"{host.url} answers in an unknown form."
        remedy = "If that is the right address, deploy this release there. To train here instead: --host embedded"
        return [_host(status="broken", detail=detail, remedy=remedy)]
    if health.version not in (steptrain.__version__, "unknown"):  # a plain copy of the checkout has no version
        detail = f"{host.url} runs steptrain {health.version}, and this command is {steptrain.__version__}."
        reachable = _host(status="warning", detail=detail, remedy="Use the same release in both places.")
    return [reachable, _check_key(connection, host), *health.findings]


def _check_key(connection: Connection, host: Remote) -> Finding:
    """Try the key on uploads: a function key opens only one route, and a loopback host guards only this one."""
    try:
        connection.send(ApiCall("POST", "uploads/missing", ("missing",), body={"chunks": []}))
    except ForbiddenError as error:
        return _refused(error)
    except SteptrainError as error:
        return _key(status="skipped", detail=f"It could not be tried on uploads: {error.message}")
    if not host.on_loopback and not host.key:
        remedy = "Whoever reaches it is fully trusted. Core Tools asks for no key, so keep it behind a firewall."
        return _key(status="warning", detail="The host asks for no key.", remedy=remedy)
    if not host.on_loopback and host.url.startswith("http://"):
        return _key(status="warning", detail="The key travels unencrypted.", remedy="Use https://, or a tunnel.")
    return _key(status="ok", detail="The host lets this command in, uploads included.")


def _refused(error: ForbiddenError) -> Finding:
    return _key(status="broken", detail=error.message, remedy="Then run `steptrain doctor` again.")


def _bad_setting(error: SettingError, where: str) -> Finding:
    remedy = f"Change {error.field or 'that setting'} {where}."
    return Finding(check="settings", status="broken", detail=error.message, remedy=remedy)


def _examine_embedded(repair: bool) -> list[Finding]:
    """Run the checks with the settings that a host started from this shell would have."""
    # Imported here, so that the other commands start without them.
    from steptrain.control import doctor
    from steptrain.settings import current_settings

    home = Home.from_environment()
    wanted = host_settings(home, os.environ, Path.cwd())
    findings = [
        _check_home(home, wanted) or _check_database(home) or doctor.check_app(),
        _key(status="ok", detail="The embedded host keeps its own."),
    ]
    os.environ.update(wanted.environ)
    try:
        settings = current_settings()
    except SettingError as error:
        return [*findings, _bad_setting(error, "in this shell"), doctor.check_torch()]
    return findings + doctor.examine(settings, repair=repair)


def _check_database(home: Home) -> Finding | None:
    from steptrain.host.engine.database import check_file

    try:
        if home.database.is_file():
            check_file(home.database)
    except DamagedError as error:
        return _host(status="broken", detail=f"{error.message}.")
    return None


def _check_home(home: Home, wanted: HostSettings) -> Finding | None:
    """Check the home and its host. None if the home is usable and has no host."""
    stop = "End it with `steptrain stop`. Its runs continue under the next host."
    try:
        with tempfile.TemporaryFile(dir=next(filter(os.path.lexists, [home.path, *home.path.parents]), home.path)):
            live, locked = launcher.find(home), home.is_locked()
    except (OSError, SettingError) as error:
        cause = error.strerror if isinstance(error, OSError) else "its lock cannot be taken"
        remedy = "Set STEPTRAIN_HOME to a folder that you can write to."
        return _host(status="broken", detail=f"{home.path} cannot be the home: {cause}.", remedy=remedy)
    if live is None:
        detail = f"A host holds {home.path} and does not answer. Its log is {home.log}."
        return _host(status="broken", detail=detail, remedy=stop) if locked else None
    detail = f"The embedded host answers at {live.address.url}"
    if wanted.are_ignored_by(live.address):
        return _host(status="warning", detail=f"{detail}, with other settings than those checked here.", remedy=stop)
    return _host(status="ok", detail=f"{detail}.")
