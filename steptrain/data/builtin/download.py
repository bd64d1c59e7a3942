"""Downloads one file, and tells a passing fault from a lasting one and from a machine that is offline."""

import gzip
import io
import zlib
from collections.abc import Callable
from urllib.parse import urlsplit

import requests
from urllib3.exceptions import MaxRetryError

from steptrain.errors import DataError, UnavailableError
from steptrain.system.network import explain, timed_out

OnBytes = Callable[[], None]

SILENCE_SECONDS = 5.0
_CHUNK_BYTES = 2**15
_BUSY_STATUSES = (408, 429)
_BROKEN = (requests.ConnectionError, requests.Timeout, requests.exceptions.ChunkedEncodingError)
# The hosts that this process has connected to. When one of them is out of reach, the network has only dropped out.
_reached: set[str] = set()


class InterruptedDownloadError(UnavailableError, DataError):
    """A timeout, a dropped connection or a busy server. A step that raises it is retried."""


class OfflineError(DataError):
    """No connection could be made to a host that was never reached: no such name, no route, or a refusal."""


def download(url: str, max_bytes: int, on_progress: OnBytes) -> bytes:
    content, shown = bytearray(), public_url(url)
    host = urlsplit(shown).netloc
    try:
        with requests.get(url, stream=True, timeout=SILENCE_SECONDS) as response:
            _reached.add(host)
            if (status := response.status_code) != 200:
                is_busy = status >= 500 or status in _BUSY_STATUSES
                raise (InterruptedDownloadError if is_busy else DataError)(f"{shown} answered {status}")
            for chunk in response.iter_content(_CHUNK_BYTES):
                content += chunk
                if len(content) > max_bytes:
                    raise DataError(f"{shown} sent more than {max_bytes:,} bytes")
                on_progress()
            # With no stated length, a connection that drops looks like the end of the file.
            has_length = "Content-Length" in response.headers or "Transfer-Encoding" in response.headers
            if not has_length and _is_cut_short(content, 2 * max_bytes):
                raise InterruptedDownloadError(f"{shown} was cut short after {len(content):,} bytes")
    except requests.RequestException as error:
        message = f"{shown} could not be fetched ({explain(error)})"
        if not isinstance(error, _BROKEN):
            raise DataError(message) from None
        # requests wraps this error when it cannot connect, and others when a connection breaks.
        if not any(isinstance(cause, MaxRetryError) for cause in error.args):
            _reached.add(host)
        is_passing = host in _reached or timed_out(error)
        raise (InterruptedDownloadError if is_passing else OfflineError)(message) from None
    return bytes(content)


def _is_cut_short(content: bytearray, max_unpacked_bytes: int) -> bool:
    """True for the start of a gzip file, which every built-in data set's files are."""
    try:
        with gzip.open(io.BytesIO(content)) as file:
            file.seek(max_unpacked_bytes)
    except EOFError:
        return True
    except (OSError, zlib.error):
        return False  # the checksum will refuse it
    return not content


def public_url(url: str) -> str:
    """Leave out a private mirror's user name and password, since errors end up in a run's logs."""
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
