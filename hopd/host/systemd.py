"""The `hopd systemd-unit` command."""

import sys
from pathlib import Path

from hopd.core.errors import UsageError
from hopd.host.parameters import Configured
from hopd.host.preflight import configured_driver
from hopd.settings import SYSTEM_CONFIG, Address, Settings

# bubblewrap needs namespaces, mounts and netlink, and emulation needs memory that is writable and executable.
_CONFINEMENT = """\
NoNewPrivileges=yes
ProtectSystem=strict
PrivateTmp=yes
ProtectClock=yes
ProtectControlGroups=yes
ProtectKernelLogs=yes
ProtectKernelModules=yes
ProtectKernelTunables=yes
ProtectProc=invisible
DevicePolicy=closed
DeviceAllow=/dev/kvm rw
LockPersonality=yes
RestrictRealtime=yes
RestrictAddressFamilies=AF_UNIX AF_INET AF_INET6 AF_NETLINK
SystemCallArchitectures=native
SystemCallFilter=@system-service @mount seccomp
SystemCallErrorNumber=EPERM
"""
_NO_CONFINEMENT = "# Containers need root, and would inherit any confinement: sudo could not work in them.\n"
_OWN_STATE_DIRECTORY = Path("/var/lib/hopd")
_HOMES = ("/home", "/root", "/run/user")
_TEMPORARY_FOLDERS = ("/tmp", "/var/tmp")
_FIRST_PORT_FOR_ANYONE = 1024


def systemd_unit(*, settings: Configured) -> None:
    """Print a systemd unit that serves with these settings."""
    configured_driver(settings)  # This raises an error if the driver cannot be loaded.
    is_confined = settings.driver != "container"
    if is_confined and _is_under(Path(sys.executable), _HOMES):
        sys.stderr.write("hopd: this unit hides home folders, and hopd is installed in one; install it in /opt/hopd\n")
    # In a command, systemd would take a dollar sign for a variable.
    command = " ".join(_quoted(word).replace("$", "$$") for word in [sys.executable, "-m", "hopd", *_flags(settings)])
    template = Path(__file__).with_name("hopd.service").read_text()
    sys.stdout.write(
        template.format(
            user="hopd" if is_confined else "root",
            command=command,
            confinement=_confinement(settings) if is_confined else _NO_CONFINEMENT,
        )
    )


def _is_under(path: Path, folders: tuple[str, ...]) -> bool:
    return any(map(path.is_relative_to, folders))


def _quoted(word: object) -> str:
    text = str(word)
    if not text.isprintable():
        raise UsageError(f"a unit cannot hold {text!r}", "use a value with no control characters")
    escaped = text.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%")
    return escaped if escaped == text and " " not in text and "'" not in text else f'"{escaped}"'


def _flags(settings: Settings) -> list[str]:
    """Returns the flags that give the service these settings. A file that it can read is named, not copied."""
    file = settings.file
    can_read_the_file = file is not None and not _is_under(file, _HOMES + _TEMPORARY_FOLDERS)
    flags = [f"--config={file}"] if can_read_the_file and file != SYSTEM_CONFIG else []
    names = settings.model_fields_set - (settings.from_the_file if can_read_the_file else set())
    for name in sorted(names | {"driver"}):
        value = getattr(settings, name)
        flags.append(f"--{name.replace('_', '-')}={','.join(value) if isinstance(value, tuple) else value}")
    return flags


def _confinement(settings: Settings) -> str:
    """Returns the unit's limits, with openings for the folders, files and ports that the settings name."""
    paths = {name: value for name, value in settings if name in settings.model_fields_set and isinstance(value, Path)}
    hidden = {name: path for name, path in paths.items() if _is_under(path, _HOMES + _TEMPORARY_FOLDERS)}
    # Nothing can be mounted below a home that is hidden with `yes`.
    lines = [f"ProtectHome={'tmpfs' if any(_is_under(path, _HOMES) for path in paths.values()) else 'yes'}"]
    lines += [
        f"{'BindPaths' if name == 'state_dir' else 'BindReadOnlyPaths'}={_quoted(path)}"
        for name, path in hidden.items()
    ]
    state = paths.get("state_dir", _OWN_STATE_DIRECTORY)
    if state != _OWN_STATE_DIRECTORY:
        make_it = f"/usr/bin/install --directory --owner=hopd --mode=0700 {_quoted(state).replace('$', '$$')}"
        lines += [f"ExecStartPre=+{make_it}", f"ReadWritePaths={_quoted(f'-{state}')}"]
    addresses = [settings.ssh_listen, settings.http_listen]
    if settings.driver == "nomad":
        addresses.append(settings.node_listen)
    if any(0 < Address.parse(address).port < _FIRST_PORT_FOR_ANYONE for address in addresses):
        lines += ["CapabilityBoundingSet=CAP_NET_BIND_SERVICE", "AmbientCapabilities=CAP_NET_BIND_SERVICE"]
    else:
        lines.append("CapabilityBoundingSet=")
    return _CONFINEMENT + "".join(f"{line}\n" for line in lines)
