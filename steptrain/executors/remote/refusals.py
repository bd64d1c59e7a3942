"""Passes an error code from a job that cannot write to the store to the host, as a line in the job's output.

A job may have been submitted by an earlier release, so the line's format must never change. This module runs
before a job's requirements are installed, so it imports only the standard library.
"""

import contextlib
import json

_MARK = "steptrain cannot run here: "


def refusal(code: str, message: str) -> str:
    return _MARK + json.dumps([code, message])


def find_refusal(printed: str) -> tuple[str, str] | None:
    """Return the code and the message. A service may add its own text before and after them."""
    for text in printed.split(_MARK)[1:]:
        with contextlib.suppress(ValueError):
            found, _ = json.JSONDecoder().raw_decode(text)
            if isinstance(found, list):
                code, message = found
                return str(code), str(message)
    return None
