"""Finds the server. There is no default, so that nothing is ever sent to an address that nobody chose."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

_MAX_SOCKET_PATH_BYTES = 107


@dataclass(frozen=True)
class Endpoint:
    url: str
    socket: str | None = None
    headers: dict[str, str] = field(default_factory=dict, repr=False)

    def __str__(self) -> str:
        return self.socket or self.url


def find_endpoint(url: str | None, api_key: str | None, store: str | os.PathLike[str] | None) -> Endpoint:
    if store is not None:
        if url is not None or api_key is not None:
            raise ValueError("Give either store, or url and api_key, but not both.")
        return _in_store(Path(store))
    url = url or os.environ.get("E2B_API_URL")
    if not url:
        raise ValueError(
            'No server is named. Set E2B_API_URL and E2B_API_KEY as "vmfork serve" prints them, '
            "or pass url and api_key, or store."
        )
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError(f"The server's URL must be like http://127.0.0.1:PORT, but is {url!r}.")
    api_key = (api_key or os.environ.get("E2B_API_KEY", "")).strip()
    if not api_key:
        raise ValueError('There is no key. Set E2B_API_KEY as "vmfork serve" prints it, or pass api_key.')
    return Endpoint(url, headers={"X-API-KEY": api_key})


def _in_store(store: Path) -> Endpoint:
    socket = str(store.expanduser().absolute() / "holder" / "socket")
    if len(os.fsencode(socket)) > _MAX_SOCKET_PATH_BYTES:
        raise ValueError(f"{socket} is too long for a socket. Name the store by a shorter symbolic link.")
    return Endpoint("http://localhost", socket)
