"""Chooses the host and its key, and saves both as a login."""

import json
import os
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from steptrain.embedded.home import Home
from steptrain.errors import InputError, SettingError
from steptrain.spec.validation import field_error
from steptrain.system.files import when_not_busy, write_private
from steptrain.system.network import is_loopback

EMBEDDED = "embedded"


@dataclass(frozen=True)
class Remote:
    """A host that is reached by its address, and that steptrain neither starts nor stops."""

    url: str
    key: str | None = field(default=None, repr=False)

    @property
    def on_loopback(self) -> bool:
        return is_loopback(urlsplit(self.url).hostname or "")


def choose_remote(host: str | None, key: str | None) -> Remote | None:
    """Return the host named by the argument, else the environment, else the saved login. None means embedded."""
    named = host or os.environ.get("STEPTRAIN_HOST")
    if named == EMBEDDED:
        return None
    if named:
        url = check_url(named)
    elif login := saved_login():
        url = login.url
    else:
        return None
    key = key or environment_key(url)
    if not key and (login := saved_login()) and login.url == url:
        key = login.key
    return Remote(url, check_key(key) if key else None)


def with_home_key(remote: Remote) -> Remote:
    """If no key was given and the address is that of this home's embedded host, add that host's key."""
    if remote.key or not remote.on_loopback:
        return remote
    home = Home.from_environment()
    address = home.address()
    ours = address is not None and address.url == remote.url.replace("//localhost:", "//127.0.0.1:")
    return Remote(remote.url, home.key()) if ours and home.is_locked() else remote


def environment_key(url: str) -> str | None:
    """Return STEPTRAIN_KEY, unless it was set together with another host."""
    paired = os.environ.get("STEPTRAIN_HOST")
    if paired and paired != EMBEDDED and check_url(paired) != url:
        return None
    return os.environ.get("STEPTRAIN_KEY")


def check_url(text: str) -> str:
    """Validate and normalize an address. No error quotes `text`, which may have a key pasted into it."""
    text = text.strip()
    try:
        parts = urlsplit(text if "://" in text else f"//{text}")
        name, _ = parts.hostname, parts.port
    except ValueError:
        name = None
    if not name or parts.scheme not in ("", "http", "https") or re.search(r"[\x00-\x20]", text):
        raise field_error("host", "expected an address such as https://my-app.azurewebsites.net")
    if parts.query or parts.fragment or "@" in parts.netloc:
        raise field_error("host", "give the address alone, and the key separately")
    scheme = parts.scheme or ("http" if is_loopback(name) else "https")
    path = parts.path.rstrip("/").removesuffix("/api/runs").removesuffix("/api")
    return f"{scheme}://{parts.netloc.lower()}{path}"


def check_key(key: str) -> str:
    """Reject a key that is not valid in a header, because the HTTP library's own error would quote it."""
    key = key.strip()
    if not re.fullmatch(r"[!-~]+", key):
        raise field_error("key", "expected ASCII letters, digits and punctuation, with no spaces")
    return key


def login_file() -> Path:
    folder = os.environ.get("APPDATA" if sys.platform == "win32" else "XDG_CONFIG_HOME")
    return Path(folder or Path("~/.config").expanduser()) / "steptrain" / "login.json"


def saved_login() -> Remote | None:
    path = login_file()
    try:
        match json.loads(when_not_busy(path.read_bytes)):
            case {"host": str(url), "key": str() | None as key}:
                return Remote(check_url(url), key)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, InputError):
        pass
    raise SettingError(f"{path} cannot be read. Log in again, or run `steptrain login --forget`.")


def save_login(remote: Remote) -> None:
    path = login_file()
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_private(path, json.dumps({"host": remote.url, "key": remote.key}) + "\n")


def forget_login() -> bool:
    """Return whether there was a login to forget."""
    try:
        when_not_busy(login_file().unlink)
    except FileNotFoundError:
        return False
    return True
