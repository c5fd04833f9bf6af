"""Logging in to a daemon. Only this module imports asyncssh, which is slow to load."""

import asyncio
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from hopd.client._errors import AuthenticationError, HostKeyError, SandboxUnavailableError
from hopd.client._target import Target

# Importing asyncssh emits many deprecation warnings, about ciphers that hopd does not offer.
warnings.filterwarnings("ignore", message=".* deprecated", module=r"asyncssh\.")
import asyncssh  # noqa: E402

SshError = asyncssh.Error
_MSG_IGNORE = 2


async def log_in(target: Target, timeout: float) -> asyncssh.SSHClientConnection:
    where = f"{target.host}:{target.port}"
    known_hosts = await asyncio.to_thread(_read_known_hosts, target.known_hosts)
    keys = [await asyncio.to_thread(_read_key, target.key_file)] if target.key_file else ()
    try:
        connection = await asyncssh.connect(
            target.host,
            target.port,
            username="cli",
            config=None,
            known_hosts=None if target.is_own_fleet else known_hosts,
            client_keys=None if target.is_own_fleet else keys,
            agent_path=None if keys else (),
            preferred_auth="publickey",
            gss_host=None,
            x509_trusted_certs=None,
            connect_timeout=timeout,
            keepalive_interval=15,
            keepalive_count_max=8,
        )
    except asyncssh.HostKeyNotVerifiable:
        hint = f"check its fingerprint and accept it once, with: ssh -p {target.port} cli@{target.host} whoami"
        raise HostKeyError(f"the host key of {where} is not one that {target.known_hosts} has for it", hint) from None
    except asyncssh.PermissionDenied:
        message = f"{where} does not accept {target.key_file or 'any key in ~/.ssh or the SSH agent'}"
        hint = "set HOPD_KEY_FILE to a user's key, or have the operator run: hopd user add NAME --key FILE"
        raise AuthenticationError(message, hint) from None
    except (OSError, asyncssh.Error) as error:
        message = f"hopd at {where} cannot be reached: {str(error) or 'it did not answer in time'}"
        raise SandboxUnavailableError(message, "check HOPD_HOST, and that the daemon is running") from error
    _skip_ignore_packets(connection)
    return connection


def _skip_ignore_packets(connection: Any) -> None:
    """Drops the empty packet that asyncssh sends before each real one, for CBC ciphers. Each would wake the daemon."""
    send = connection.send_packet

    def send_unless_ignorable(kind: int, *fields: bytes, **options: object) -> None:
        if kind != _MSG_IGNORE:
            send(kind, *fields, **options)

    connection.send_packet = send_unless_ignorable


def _read_key(path: Path) -> asyncssh.SSHKey:
    try:
        return asyncssh.read_private_key(path)
    except (OSError, ValueError) as error:
        hint = "name a private key with no passphrase, or name none and load it into the SSH agent"
        raise AuthenticationError(f"the key {path} cannot be used: {error}", hint) from None


def _read_known_hosts(path: Path) -> asyncssh.SSHKnownHosts:
    try:
        lines = path.read_text(errors="replace").splitlines()
    except FileNotFoundError:
        lines = []
    except OSError as error:
        raise HostKeyError(f"{path} cannot be read: {error.strerror}", "set HOPD_KNOWN_HOSTS") from None
    known = asyncssh.SSHKnownHosts()
    for line in lines:
        with suppress(ValueError):  # ssh, too, passes over a line that it cannot read.
            known.load(line)
    return known
