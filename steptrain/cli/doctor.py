"""The command that checks a set-up, and says how to fix it. It starts no host, since that would resume runs."""

import os
import tempfile
from functools import partial
from pathlib import Path

import typer
from pydantic import ValidationError
from rich.text import Text

import steptrain
from steptrain.cli.options import AsJson, Host, Key
from steptrain.cli.output import FAILED, output
from steptrain.client.connection import ApiCall, Connection
from steptrain.client.display.text import printable
from steptrain.client.remote import Remote, choose_remote
from steptrain.control.findings import Finding, Health
from steptrain.embedded import processes
from steptrain.embedded.home import Home
from steptrain.embedded.settings import host_settings
from steptrain.errors import ForbiddenError, SettingError, SteptrainError

_ANSWER_SECONDS = 240
_COLOURS = {"ok": "green", "warning": "yellow", "broken": "bold red", "skipped": "dim"}
# The checks that need a host with valid settings.
_ON_THE_HOST = ("store", "torch", "limits", "ray", "azureml")

_host = partial(Finding, check="host")
_key = partial(Finding, check="key")


def doctor(host: Host = None, key: Key = None, as_json: AsJson = False) -> None:
    """Check the host, key, store, torch, limits and executors, and say how to fix them."""
    try:
        remote = choose_remote(host, key)
    except SettingError as error:
        findings = [_host(status="broken", detail=error.message, remedy="Or name a host with --host.")]
    else:
        findings = _examine_remote(remote) if remote else _examine_embedded()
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


def _examine_remote(remote: Remote) -> list[Finding]:
    connection = Connection(remote)
    answers = _host(status="ok", detail=f"{remote.url} answers.")
    try:
        call = ApiCall("GET", "health", ("version", "findings"), answer_seconds=_ANSWER_SECONDS)
        health = Health.model_validate(connection.send(call))
    except ForbiddenError as error:
        return [answers, _refused(error)]
    except SettingError as error:
        return [answers, _bad_setting(error, "on the host")]
    except (SteptrainError, ValidationError) as error:
        detail = error.message if isinstance(error, SteptrainError) else f"{remote.url} answers in an unknown form."
        remedy = "If that is the right address, deploy this release there. To train here instead: --host embedded"
        return [_host(status="broken", detail=detail, remedy=remedy)]
    if health.version not in (steptrain.__version__, "unknown"):  # a plain copy of the checkout has no version
        detail = f"{remote.url} runs steptrain {health.version}, and this command is {steptrain.__version__}."
        answers = _host(status="warning", detail=detail, remedy="Use the same release in both places.")
    return [answers, _check_key(connection, remote), *health.findings]


def _check_key(connection: Connection, remote: Remote) -> Finding:
    """Try the key on uploads: a function key opens only one route, and a loopback host guards only this one."""
    try:
        connection.send(ApiCall("POST", "uploads/missing", ("missing",), body={"chunks": []}))
    except ForbiddenError as error:
        return _refused(error)
    except SteptrainError as error:
        return _key(status="skipped", detail=f"It could not be tried on uploads: {error.message}")
    if not remote.on_loopback and not remote.key:
        remedy = "Whoever reaches it is fully trusted. Core Tools asks for no key, so keep it behind a firewall."
        return _key(status="warning", detail="The host asks for no key.", remedy=remedy)
    if not remote.on_loopback and remote.url.startswith("http://"):
        return _key(status="warning", detail="The key travels unencrypted.", remedy="Use https://, or a tunnel.")
    return _key(status="ok", detail="The host lets this command in, uploads included.")


def _refused(error: ForbiddenError) -> Finding:
    return _key(status="broken", detail=error.message, remedy="Then run `steptrain doctor` again.")


def _bad_setting(error: SettingError, where: str) -> Finding:
    remedy = f"Change {error.field or 'that setting'} {where}."
    return Finding(check="settings", status="broken", detail=error.message, remedy=remedy)


def _examine_embedded() -> list[Finding]:
    """Run the checks with the settings that a host started from this shell would have."""
    # Imported here, so that the other commands start without them.
    from steptrain.control import doctor
    from steptrain.settings import current_settings

    home = Home.from_environment()
    wanted = host_settings(home, os.environ, Path.cwd())
    findings = [
        _check_home(home, wanted.settings_hash) or doctor.check_app(),
        _key(status="ok", detail="The embedded host keeps its own."),
    ]
    os.environ.update(wanted.environ)
    try:
        settings = current_settings()
    except SettingError as error:
        return [*findings, _bad_setting(error, "in this shell"), doctor.check_torch()]
    return findings + doctor.examine(settings)


def _check_home(home: Home, settings_hash: str) -> Finding | None:
    """Check the home and its host. None if the home is usable and has no host."""
    stop = "End it with `steptrain stop`. Its runs continue under the next host."
    try:
        with tempfile.TemporaryFile(dir=next(filter(os.path.lexists, [home.path, *home.path.parents]), home.path)):
            live, locked = processes.find(home), home.is_locked()
    except (OSError, SettingError) as error:
        cause = error.strerror if isinstance(error, OSError) else "its lock cannot be taken"
        remedy = "Set STEPTRAIN_HOME to a folder that you can write to."
        return _host(status="broken", detail=f"{home.path} cannot be the home: {cause}.", remedy=remedy)
    if live is None:
        detail = f"A host holds {home.path} and does not answer. Its log is {home.log}."
        return _host(status="broken", detail=detail, remedy=stop) if locked else None
    detail = f"The embedded host answers at {live.address.url}"
    if live.address.settings_hash != settings_hash:
        return _host(status="warning", detail=f"{detail}, with other settings than those checked here.", remedy=stop)
    return _host(status="ok", detail=f"{detail}.")
