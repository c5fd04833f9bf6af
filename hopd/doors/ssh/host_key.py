"""The key by which clients know this daemon."""

from pathlib import Path

import asyncssh

from hopd.core.errors import HopdError
from hopd.system.files import write_atomically


def load_host_key(path: Path) -> asyncssh.SSHKey:
    """Reads the host key, after generating one if there is none."""
    if not path.exists():
        write_atomically(path, asyncssh.generate_private_key("ssh-ed25519").export_private_key(), replace=False)
    try:
        return asyncssh.read_private_key(path)
    except asyncssh.KeyImportError:
        raise HopdError(f"{path} is damaged", "restore it, or delete it and have clients accept a new one") from None
