"""Checks that bubblewrap works on this host, and words the fix if it does not."""

import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from hopd.core.errors import UnavailableError
from hopd.system.confinement import OWN_BUBBLEWRAP, confine, system_files, with_dac_override
from hopd.system.programs import find_program

_PROFILE = "/etc/apparmor.d/hopd-bwrap"


def check_confinement() -> None:
    """Raises UnavailableError unless both `confine` and `with_dac_override` work on this host.

    Both are tried because, from 25.04, Ubuntu's stock AppArmor profile allows only the first.
    """
    with tempfile.TemporaryDirectory() as folder:
        unreadable = Path(folder, "closed")
        unreadable.touch(mode=0)
        commands = (
            confine(["/bin/true"], system_files()),
            with_dac_override([find_program("cat"), str(unreadable)]),
        )
        for argv in commands:
            trial = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
            if trial.returncode != 0:
                raise UnavailableError(f"bubblewrap cannot run here ({trial.stderr.strip()})", _fix_for_bubblewrap())


def _fix_for_bubblewrap() -> str:
    """Returns a hint for the likeliest reason that bubblewrap cannot run."""
    if fix := fix_for_user_namespaces():
        return fix
    if apparmor_restricts_user_namespaces():
        # A profile for /usr/bin/bwrap would clash with Ubuntu's own, and could break Flatpak.
        profile = f"abi <abi/4.0>, profile hopd-bwrap {OWN_BUBBLEWRAP} flags=(unconfined) {{ userns, }}"
        return (
            "AppArmor restricts it, so give hopd a copy with a profile of its own: "
            f"{command_to_copy_bubblewrap()} && "
            f"echo '{profile}' | sudo tee {_PROFILE} && sudo apparmor_parser -r {_PROFILE}"
        )
    return "bubblewrap needs to make namespaces and mounts; in a container, run hopd privileged or on the host instead"


def command_to_copy_bubblewrap() -> str:
    """Returns the shell command with which the operator makes or updates hopd's own copy of bubblewrap."""
    return f"sudo install -D {find_program('bwrap')} {OWN_BUBBLEWRAP}"


def fix_for_user_namespaces() -> str | None:
    """Returns a hint for turning user namespaces on, or None if no sysctl has turned them off."""
    for name, value in (("user.max_user_namespaces", 63000), ("kernel.unprivileged_userns_clone", 1)):
        if _sysctl(name) == "0":
            setting = f"echo {name}={value} | sudo tee -a /etc/sysctl.d/hopd.conf"
            return f"allow user namespaces: {setting} && sudo sysctl --system"
    return None


def apparmor_restricts_user_namespaces() -> bool:
    return _sysctl("kernel.apparmor_restrict_unprivileged_userns") == "1"


def _sysctl(name: str) -> str:
    """Returns the value of a kernel setting, or "" if it cannot be read."""
    with suppress(OSError):
        return Path("/proc/sys", *name.split(".")).read_text().strip()
    return ""
