"""Where the daemon is, and which key to show it."""

import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

import httpx

from .errors import invalid


@dataclass(frozen=True)
class Endpoint:
    url: str
    api_key: str | None = field(repr=False)
    announced: bool = False
    """Found through the home, so it may change when the daemon restarts."""


def _setting(name: str, given: str | None = None) -> str:
    return (given or "").strip() or os.environ.get(f"TORPOR_{name}", "").strip()


def _parse_url(typed: str) -> str:
    refusal = invalid("The daemon's address (TORPOR_URL) must look like http://HOST:PORT or https://HOST.")
    try:
        url = httpx.URL(typed if "://" in typed else f"http://{typed}")
    except httpx.InvalidURL:
        raise refusal from None
    if url.scheme not in ("http", "https") or not url.host or url.userinfo or url.query or (url.port or 0) > 65535:
        raise refusal
    return f"{url.scheme}://{url.netloc.decode()}{url.raw_path.decode()}".rstrip("/?")


def _default_home() -> Path:
    data = Path(os.environ.get("XDG_DATA_HOME", ""))
    return (data if data.is_absolute() else Path("~/.local/share")) / "torpor"


def _read_announcement(home: Path) -> Endpoint | None:
    try:
        daemon = json.loads((home.expanduser() / "daemon.json").read_bytes())
        # A daemon that was killed leaves its file behind, and anyone may have taken its port since.
        os.kill(daemon["pid"], 0)
    except (OSError, ValueError):
        return None
    return Endpoint(daemon["url"], daemon["apiKey"])


def _default_url() -> str:
    host = _setting("HOST")
    host = "127.0.0.1" if host in ("", "0.0.0.0", "::") else f"[{host}]" if ":" in host else host
    return _parse_url(f"{host}:{_setting('PORT') or 7466}")


def find_endpoint(url: str | None, api_key: str | None, home: str | None) -> Endpoint:
    typed = _setting("URL", url)
    url, api_key = typed and _parse_url(typed), _setting("API_KEY", api_key) or None
    if api_key and not re.fullmatch(r"[!-~]{1,512}", api_key):
        raise invalid("The API key (TORPOR_API_KEY) must be printable, with no spaces.")
    local = None if url and api_key else _read_announcement(Path(_setting("HOME", home) or _default_home()))
    # The announced address is the one used, since `localhost` may also stand for one where someone else listens.
    if local and url.replace("//localhost:", "//127.0.0.1:") in ("", local.url):
        return Endpoint(local.url, api_key or local.api_key, announced=True)
    return Endpoint(url or _default_url(), api_key)
