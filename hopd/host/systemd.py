"""The `hopd systemd-unit` command."""

import sys
from pathlib import Path

from hopd.host.parameters import Configured
from hopd.host.preflight import configured_driver

# bubblewrap needs namespaces, mounts and netlink, and emulation needs memory that is writable and executable.
_CONFINEMENT = """\
NoNewPrivileges=yes
CapabilityBoundingSet=
ProtectSystem=strict
ProtectHome=yes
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


def systemd_unit(*, settings: Configured) -> None:
    """Print a systemd unit for this installation."""
    configured_driver(settings)  # This raises an error if the driver cannot be loaded.
    is_installed_in_a_home = Path(sys.executable).parts[1] in ("home", "root")
    if is_installed_in_a_home and settings.driver != "container":
        sys.stderr.write("hopd: this unit hides home folders, and hopd is installed in one; install it in /opt/hopd\n")
    program = sys.executable.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%")
    if settings.driver == "container":
        user = "root"
        confinement = _NO_CONFINEMENT
    else:
        user = "hopd"
        confinement = _CONFINEMENT
    command = f'"{program}" -m hopd --driver {settings.driver}'
    template = Path(__file__).with_name("hopd.service").read_text()
    sys.stdout.write(template.format(user=user, command=command, confinement=confinement))
