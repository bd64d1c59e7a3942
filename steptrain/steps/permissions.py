"""What this host lets a spec use: uploaded code and secrets. Checked for a new run, and again by each step."""

from steptrain.errors import ForbiddenError, InputError
from steptrain.settings import ALLOW_CODE, SECRETS, Settings
from steptrain.spec import Spec


def check_allowed(spec: Spec, settings: Settings) -> None:
    # A job installs the requirements, which runs code as surely as an upload does.
    installed = ["requirements"] if spec.requirements and spec.resources.is_remote else []
    if (spec.entries or installed) and not settings.allow_code:
        field = next(iter([*spec.entries, *installed]))
        raise ForbiddenError(
            f"{field}: this host does not run uploaded code. Whoever runs it can set {ALLOW_CODE}=1", field=field
        )
    if spec.determined is not None and spec.resources.processes > 1:
        raise InputError(
            "resources.workers: a Determined trial makes its updates itself, so it runs on one worker. For more, "
            "write it as a steptrain.Recipe with a loss method",
            field="resources.workers",
        )
    for name in spec.secrets:
        if name not in settings.secrets:
            raise InputError(f"secrets: {name} is not listed in the host's {SECRETS} setting", field="secrets")
        if not settings.secrets[name]:
            raise InputError(f"secrets: {name} is not set on the host", field="secrets")
