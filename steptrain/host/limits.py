"""Azure's limits. The embedded host enforces them too, so that what works here also works on Azure."""

import json
from typing import Any

from steptrain.errors import InputError, TooLargeError

# The Durable Task Scheduler's limit on each input, output and event.
MAX_PAYLOAD_BYTES = 1024 * 1024
# The default of Json.NET, which the Durable extension parses with.
MAX_PAYLOAD_DEPTH = 64
# The extension allows 16 KB of UTF-16, after rounding to whole kilobytes.
MAX_CUSTOM_STATUS_CHARACTERS = 8703
MAX_INSTANCE_ID_CHARACTERS = 256
MAX_TASKS_PER_EXECUTION = 100_000
MAX_REQUEST_BYTES = 100 * 1024 * 1024
MAX_HTTP_SECONDS = 230.0
MAX_ERROR_CHARACTERS = 16_000


def load_payload(text: str) -> Any:
    """Parse JSON that Python wrote. Its NaN and Infinity become strings, so that answers stay valid JSON."""
    return json.loads(text, parse_constant=str)


def check_payload(text: str, what: str) -> str:
    """Return `text` if it is JSON of a size and depth that Azure accepts."""
    if (size := len(text.encode())) > MAX_PAYLOAD_BYTES:
        raise TooLargeError(f"{what} is {size:,} bytes; the limit is {MAX_PAYLOAD_BYTES:,}")
    try:
        too_deep = _depth(json.loads(text)) > MAX_PAYLOAD_DEPTH
    except RecursionError:
        too_deep = True
    except ValueError as error:
        raise InputError(f"{what} is not valid JSON: {error}") from error
    if too_deep:
        raise InputError(f"{what} is nested more than {MAX_PAYLOAD_DEPTH} deep")
    return text


def check_custom_status(status: object) -> str:
    """Return `status` as JSON text if it fits."""
    compact = json.dumps(status, ensure_ascii=False, separators=(",", ":"))
    characters = len(compact.encode("utf-16-le", "surrogatepass")) // 2
    if characters > MAX_CUSTOM_STATUS_CHARACTERS:
        raise TooLargeError(
            f"the custom status is {characters:,} characters; the limit is {MAX_CUSTOM_STATUS_CHARACTERS:,}"
        )
    return check_payload(json.dumps(status), "the custom status")


def check_instance_id(instance_id: str) -> str:
    if (
        not 0 < len(instance_id) <= MAX_INSTANCE_ID_CHARACTERS
        or not instance_id.isprintable()
        or instance_id.startswith("@")
        or any(character in instance_id for character in "/\\#?")
    ):
        raise InputError(
            f"{instance_id[:80]!r} is not an instance id: use 1 to {MAX_INSTANCE_ID_CHARACTERS} printable "
            "characters, with none of / \\ # ? and no leading @"
        )
    return instance_id


def check_version(version: str) -> str:
    if not isinstance(version, str) or not version.isprintable():
        raise InputError(f"{version!r} is not a version: use printable text")
    return version


def shorten(message: str) -> str:
    """Cut the middle out of a long error: it may quote a whole payload, and history is read on every turn."""
    half = MAX_ERROR_CHARACTERS // 2
    return message if len(message) <= MAX_ERROR_CHARACTERS else f"{message[:half]} [...] {message[-half:]}"


def _depth(value: object) -> int:
    depth, level = 0, [value]
    while containers := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    return depth
