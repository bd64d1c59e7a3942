"""Fetches one file over HTTP, within limits of size and patience."""

from collections.abc import Callable
from urllib.parse import urlsplit

import requests

from steptrain.errors import DataError
from steptrain.system.network import explain

SILENCE_SECONDS = 5.0
_CHUNK_BYTES = 2**15


def download(url: str, max_bytes: int, on_progress: Callable[[], None]) -> bytes:
    content = bytearray()
    try:
        with requests.get(url, stream=True, timeout=SILENCE_SECONDS) as response:
            if response.status_code != 200:
                raise DataError(f"{public_url(url)} answered {response.status_code}")
            for chunk in response.iter_content(_CHUNK_BYTES):
                content += chunk
                if len(content) > max_bytes:
                    raise DataError(f"{public_url(url)} sent more than {max_bytes:,} bytes")
                on_progress()
    except requests.RequestException as error:
        raise DataError(f"{public_url(url)} could not be fetched ({explain(error)})") from None
    return bytes(content)


def public_url(url: str) -> str:
    """Leave out a private mirror's user name and password, since errors end up in a run's logs."""
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
