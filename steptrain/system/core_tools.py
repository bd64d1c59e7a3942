"""Asks Core Tools whether it checks keys. Unless it was started with --enableAuth, every caller is its admin.

A key of the app's own would not do: the host's admin and Durable routes do not pass through the app.
"""

import contextlib
import functools
import http.client
from collections.abc import Mapping

from steptrain.errors import UnavailableError
from steptrain.system.network import explain

# Core Tools sets both. The second is `localhost:PORT`.
VARIABLES = _MARK, _ADDRESS = "FUNCTIONS_CORETOOLS_ENVIRONMENT", "WEBSITE_HOSTNAME"
_TIMEOUT_SECONDS = 10


def is_keyless(environ: Mapping[str, str]) -> bool:
    """True under a Core Tools that asks for no key. Raise UnavailableError if that cannot be found out."""
    return bool(environ.get(_MARK)) and _answers_without_key(environ.get(_ADDRESS, ""))


@functools.cache
def _answers_without_key(address: str) -> bool:
    if not address:
        raise _unknown(f"{_ADDRESS} is not set")
    try:
        with contextlib.closing(http.client.HTTPConnection(address, timeout=_TIMEOUT_SECONDS)) as connection:
            connection.request("GET", "/admin/host/status")
            status = connection.getresponse().status
    except (OSError, http.client.HTTPException) as error:
        raise _unknown(f"http://{address} cannot be reached: {explain(error)}") from None
    if status not in {200, 401}:
        raise _unknown(f"http://{address} answered {status}")
    return status == 200


def _unknown(reason: str) -> UnavailableError:
    return UnavailableError(f"uploaded code runs only if Core Tools checks keys, and that is unknown, since {reason}")
