"""Checks URLs, and explains why a connection failed."""

import ipaddress
from collections.abc import Iterator
from urllib.parse import urlsplit


def has_host(url: str) -> bool:
    """Whether the URL has a host name, and a valid port if it has one."""
    try:
        parts = urlsplit(url)
        return bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name.lower() == "localhost"


def is_localhost(url: str) -> bool:
    """Whether the URL names this machine in one of the three usual ways. Other loopback addresses do not count."""
    return urlsplit(url).hostname in {"localhost", "127.0.0.1", "::1"}


def timed_out(error: BaseException) -> bool:
    return any(isinstance(cause, TimeoutError) for cause in _causes(error))


def explain(error: BaseException) -> str:
    """Give the reason without the HTTP libraries' own messages, which can quote a signed URL."""
    if timed_out(error):
        return "it did not answer in time"
    reasons = (cause.strerror for cause in _causes(error) if isinstance(cause, OSError))
    return next((reason for reason in reasons if isinstance(reason, str)), "the connection broke")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        # The Azure SDK keeps the cause in an attribute of its own.
        error = getattr(error, "inner_exception", None) or error.__cause__ or error.__context__
