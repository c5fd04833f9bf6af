"""Logging in to a daemon. Only this module imports asyncssh, which is slow to load."""

import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from hopd.client._errors import AuthenticationError, HostKeyError, InvalidRequestError, SandboxUnavailableError

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # A page of them, about ciphers that hopd does not offer.
    import asyncssh

SshError = asyncssh.Error
_PORT = 2222


@dataclass(frozen=True)
class Login:
    host: str
    port: int
    key_file: Path | None
    known_hosts: Path

    @classmethod
    def of(
        cls, host: str | None, key_file: str | os.PathLike[str] | None, known_hosts: str | os.PathLike[str] | None
    ) -> Self:
        """What is not given comes from the environment."""
        host = host or os.environ.get("HOPD_HOST") or "localhost"
        key_file = key_file or os.environ.get("HOPD_KEY_FILE")
        known_hosts = known_hosts or os.environ.get("HOPD_KNOWN_HOSTS") or "~/.ssh/known_hosts"
        return cls(*_split(host), Path(key_file).expanduser() if key_file else None, Path(known_hosts).expanduser())

    async def connect(self, timeout: float) -> asyncssh.SSHClientConnection:
        where = f"{self.host}:{self.port}"
        try:
            return await asyncssh.connect(
                self.host,
                self.port,
                username="cli",
                config=None,
                known_hosts=self._read_known_hosts(),
                client_keys=self._read_key() if self.key_file else (),
                agent_path=None if self.key_file else (),
                preferred_auth="publickey",
                gss_host=None,
                x509_trusted_certs=None,
                connect_timeout=timeout,
                keepalive_interval=15,
                keepalive_count_max=8,
            )
        except asyncssh.HostKeyNotVerifiable:
            hint = f"check its fingerprint and accept it once, with: ssh -p {self.port} cli@{self.host} whoami"
            raise HostKeyError(f"the host key of {where} is not one that {self.known_hosts} has for it", hint) from None
        except asyncssh.PermissionDenied:
            message = f"{where} does not accept {self.key_file or 'any key in ~/.ssh or the SSH agent'}"
            hint = "set HOPD_KEY_FILE to a user's key, or have the operator run: hopd user add NAME --key FILE"
            raise AuthenticationError(message, hint) from None
        except (OSError, asyncssh.Error) as error:
            message = f"hopd at {where} cannot be reached: {str(error) or 'it did not answer in time'}"
            raise SandboxUnavailableError(message, "check HOPD_HOST, and that the daemon is running") from error

    def _read_key(self) -> list[asyncssh.SSHKey]:
        try:
            return [asyncssh.read_private_key(str(self.key_file))]
        except (OSError, ValueError) as error:
            hint = "name a private key with no passphrase, or name none and load it into the SSH agent"
            raise AuthenticationError(f"the key {self.key_file} cannot be used: {error}", hint) from None

    def _read_known_hosts(self) -> asyncssh.SSHKnownHosts:
        try:
            lines = self.known_hosts.read_text(errors="replace").splitlines()
        except FileNotFoundError:
            lines = []
        except OSError as error:
            raise HostKeyError(f"{self.known_hosts} cannot be read: {error.strerror}", "set HOPD_KNOWN_HOSTS") from None
        known = asyncssh.SSHKnownHosts()
        for line in lines:
            try:
                known.load(line)
            except ValueError:  # ssh, too, passes over a line that it cannot read.
                continue
        return known


def _split(host: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{host}")
        if parts.hostname and parts.netloc == host and parts.username in (None, "cli"):
            parts.hostname.encode("idna")
            return parts.hostname, parts.port or _PORT
    except ValueError:
        pass
    raise InvalidRequestError(f"{host!r} is not a daemon's address", "write HOST, HOST:PORT or [IPV6]:PORT")
