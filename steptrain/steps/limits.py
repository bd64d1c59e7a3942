"""What this host lets a run use: uploaded code, secrets and compute time."""

from steptrain.errors import ForbiddenError
from steptrain.runs.checkpoints import Manifest
from steptrain.runs.heartbeat import Heartbeat
from steptrain.settings import ALLOW_CODE, MAX_COMPUTE_HOURS, SECRETS, Settings
from steptrain.spec import Spec
from steptrain.spec.validation import field_error
from steptrain.system import core_tools


def code_refusal(settings: Settings) -> str | None:
    """Why this host runs no uploaded code, or None if it does."""
    if not settings.allow_code:
        return f"this host does not run uploaded code. Whoever runs it can set {ALLOW_CODE}=1"
    if core_tools.is_keyless(settings.environ):
        return (
            "this host asks for no key, so anyone who reaches it could run code. Start it with "
            '`func start --enableAuth`, and log in with its key, as the README says under "Under Core Tools"'
        )
    return None


def check_allowed(spec: Spec, settings: Settings) -> None:
    """Check the code and secrets of a new run, and again for each step."""
    # A job installs the requirements, which runs code as surely as an upload does.
    installed = ["requirements"] if spec.requirements and spec.resources.is_remote else []
    if (fields := [*spec.entries, *installed]) and (refusal := code_refusal(settings)):
        raise ForbiddenError(f"{fields[0]}: {refusal}", field=fields[0])
    spec.check_workers()
    for name in spec.secrets:
        if name not in settings.secrets:
            raise field_error("secrets", f"{name} is not listed in the host's {SECRETS} setting")
        if not settings.secrets[name]:
            raise field_error("secrets", f"{name} is not set on the host")


def check_ceiling(spec: Spec, settings: Settings) -> None:
    asked, ceiling = spec.limits.compute_hours, settings.max_compute_hours
    if asked is not None and ceiling is not None and asked > ceiling:
        raise field_error(
            "limits.compute_hours", f"{asked:g} is over this host's ceiling of {ceiling:g} ({MAX_COMPUTE_HOURS})"
        )


def limit_seconds(spec: Spec, settings: Settings) -> float:
    limits = (spec.limits.compute_hours, settings.max_compute_hours)
    return 3600 * min((hours for hours in limits if hours is not None), default=float("inf"))


def spent_seconds(manifest: Manifest | None, heartbeat: Heartbeat | None) -> float:
    return max(manifest.books.compute_seconds if manifest else 0, heartbeat.compute_seconds if heartbeat else 0)


def exhausted_message(spec: Spec, settings: Settings) -> str:
    hours = limit_seconds(spec, settings) / 3600
    own = settings.max_compute_hours is None or hours < settings.max_compute_hours
    remedy = "Resume it with a higher limits.compute_hours" if own else f"Raise {MAX_COMPUTE_HOURS} on the host"
    return f"The run has used its compute limit of {hours:g} hours. {remedy}."


def stall_limit(stall_seconds: float, set_up: tuple[str, float] | None) -> tuple[float, str]:
    """How long a step may go without progress just now, and what to say once it has."""
    if set_up is None:
        return stall_seconds, f"made no progress for {stall_seconds:g} s (limits.stall_seconds)"
    return set_up[1], f"spent {set_up[1]:g} s (limits.setup_seconds) on {set_up[0]}"
