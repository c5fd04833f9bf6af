"""Finds what could change the folder after its save, and what was written outside it."""

import os
import subprocess
import time
from contextlib import suppress

from box_guest.programs import as_root, own
from box_guest.protocol.failure import CommandError
from box_guest.saving.disposable import TOOLS_AT_HOME

Moment = list[str | float]
"""The id of a boot, the clock ticks since that boot, and the time of day."""

# Scratch space, and what hopd and the system write by themselves.
_NO_WORK = (
    *("/tmp", "/var/tmp", "/var/log", "/var/cache", "/var/lib/sudo", "/etc/ssl", "/usr/local/share/ca-certificates"),
    *("/etc/hosts", "/etc/hostname", "/etc/machine-id", "/etc/resolv.conf"),
)


def now() -> Moment:
    with open("/proc/sys/kernel/random/boot_id") as boot:
        return [boot.read(), time.clock_gettime(time.CLOCK_BOOTTIME) * os.sysconf("SC_CLK_TCK"), time.time()]


def any_started_since(moment: Moment) -> bool:
    """Of the user's processes. Those in the sessions of the kernel, the supervisor and this command do not count."""
    since = float(moment[1]) if moment[0] == now()[0] else 0
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as stat:
            fields = stat.read().rpartition(b")")[2].split()
            if fields[0] != b"Z" and int(fields[3]) not in (0, os.getsid(1), os.getsid(0)) and int(fields[19]) >= since:
                return True
    return False


def written_outside(root: str, moment: Moment) -> str | None:
    """A file of the box's disk that has changed since then, outside the folder."""
    home = os.path.expanduser("~")
    skipped = [root, *_NO_WORK, *(f"{home}/{name}" for name in (*TOOLS_AT_HOME, ".lesshst", ".local/state"))]
    prunes = [
        word for path in skipped for word in ("-path", path.translate({ord(it): f"\\{it}" for it in "\\*?["}), "-o")
    ]
    changed = ("(", "-type", "f", "-o", "-type", "l", ")", "-newerct", f"@{float(moment[2]):f}", "-print", "-quit")
    argv = [
        *as_root(own("find")),
        "/",
        "-xdev",
        "-ignore_readdir_race",
        "(",
        *prunes,
        "-name",
        "__pycache__",
        ")",
        "-prune",
        "-o",
        *changed,
    ]
    done = subprocess.run(argv, capture_output=True)
    if not done.stdout and any(b"/wrk" not in line for line in done.stderr.splitlines()):
        raise CommandError(done.stderr.decode(errors="replace").partition("\n")[0], "", 1)
    return done.stdout.decode(errors="replace").strip() or None
