"""Which daemon to log in to, and with what."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from hopd.client._errors import InvalidRequestError

_PORT = 2222
_OWN_FLEET = "fleet.hopd.internal"


@dataclass(frozen=True)
class Target:
    host: str
    port: int
    key_file: Path | None
    known_hosts: Path

    @property
    def is_own_fleet(self) -> bool:
        """Whether this is a box's way to its own boxes. That leads over the box's link, so neither end needs a key."""
        return self.host == _OWN_FLEET and os.path.isdir("/run/box-guest")

    @classmethod
    def of(
        cls, host: str | None, key_file: str | os.PathLike[str] | None, known_hosts: str | os.PathLike[str] | None
    ) -> Self:
        """Returns the target. What is not given comes from the environment."""
        host = host or os.environ.get("HOPD_HOST") or "localhost"
        key_file = key_file or os.environ.get("HOPD_KEY_FILE")
        known_hosts = known_hosts or os.environ.get("HOPD_KNOWN_HOSTS") or "~/.ssh/known_hosts"
        return cls(*_split(host), Path(key_file).expanduser() if key_file else None, Path(known_hosts).expanduser())


def _split(host: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{host}")
        if parts.hostname and parts.netloc == host and parts.username in (None, "cli"):
            parts.hostname.encode("idna")
            return parts.hostname, parts.port or _PORT
    except ValueError:
        pass
    raise InvalidRequestError(f"{host!r} is not a daemon's address", "write HOST, HOST:PORT or [IPV6]:PORT")
