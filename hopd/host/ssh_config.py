"""The `hopd ssh-config` command."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from hopd.doors.ssh.host_key import load_host_key
from hopd.fleet.base.names import CONTROL_LOGIN, check_name
from hopd.host.parameters import Configured
from hopd.settings import Address
from hopd.store.layout import Layout
from hopd.system.files import write_atomically


def ssh_config(
    *,
    alias: Annotated[str, Parameter(help="The name to use after the @.")] = "hopd",
    identity: Annotated[Path | None, Parameter(help="The private key to log in with.")] = None,
    settings: Configured,
) -> None:
    """Print a Host block for ~/.ssh/config."""
    layout = Layout(settings.state_dir)
    address = Address.parse(settings.ssh_listen).as_clients_know_it(settings.public_url)
    alias = check_name(alias, "host")
    layout.create()
    key = load_host_key(layout.host_key)
    known_as = address.public_name if address.port == 22 else f"[{address.public_name}]:{address.port}"
    write_atomically(layout.known_hosts, f"{known_as} ".encode() + key.export_public_key(), mode=0o644)
    lines = [
        f"# The host key's fingerprint is {key.get_fingerprint()}",
        f"HostName {address.public_name}",
        f"Port {address.port}",
        f"User {CONTROL_LOGIN}",
        # ssh writes new host keys to the first file, which it needs on a client where the second does not exist.
        f"UserKnownHostsFile ~/.ssh/known_hosts {_quoted(layout.known_hosts)}",
    ]
    if identity:
        lines += [f"IdentityFile {_quoted(identity.expanduser().absolute())}", "IdentitiesOnly yes"]
    print(f"Host {alias}", *lines, sep="\n    ")


def _quoted(path: Path) -> str:
    return '"' + str(path).replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'
