"""Finds processes that could change the working folder after its save, and files that were written outside it."""

import os
import subprocess
import time
from contextlib import suppress

from box_guest.programs import as_root, program_path
from box_guest.protocol.failure import CommandError
from box_guest.saving.disposable import TOOLS_AT_HOME

Moment = list[str | float]
"""The id of a boot, the clock ticks since that boot, and the time of day."""

# These paths are scratch space, or are written by hopd and the system themselves.
_NO_WORK = (
    *("/tmp", "/var/tmp", "/var/log", "/var/cache", "/var/lib/sudo", "/etc/ssl", "/usr/local/share/ca-certificates"),
    *("/etc/hosts", "/etc/hostname", "/etc/machine-id", "/etc/resolv.conf"),
)


def now() -> Moment:
    with open("/proc/sys/kernel/random/boot_id") as boot:
        return [boot.read(), time.clock_gettime(time.CLOCK_BOOTTIME) * os.sysconf("SC_CLK_TCK"), time.time()]


def any_started_since(moment: Moment) -> bool:
    """Returns whether a process of the user's that started after the moment is still alive.

    Processes in the Unix sessions of the kernel, the supervisor and this command do not count.
    """
    is_the_same_boot = moment[0] == now()[0]
    since = float(moment[1]) if is_the_same_boot else 0
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as stat:
            fields = stat.read().rpartition(b")")[2].split()
            is_zombie = fields[0] == b"Z"
            unix_session = int(fields[3])
            start_ticks = int(fields[19])
            if not is_zombie and unix_session not in (0, os.getsid(1), os.getsid(0)) and start_ticks >= since:
                return True
    return False


def written_outside(root: str, moment: Moment) -> str | None:
    """Returns the path of one file on the box's disk, outside `root`, that has changed since the moment, if any has."""
    home = os.path.expanduser("~")
    skipped = [root, *_NO_WORK, *(f"{home}/{name}" for name in (*TOOLS_AT_HOME, ".lesshst", ".local/state"))]
    escapes = {ord(character): f"\\{character}" for character in "\\*?["}
    argv = [*as_root(program_path("find")), "/", "-xdev", "-ignore_readdir_race", "("]
    for path in skipped:
        argv += ["-path", path.translate(escapes), "-o"]
    argv += ["-name", "__pycache__", ")", "-prune", "-o"]
    argv += ["(", "-type", "f", "-o", "-type", "l", ")", "-newerct", f"@{float(moment[2]):f}", "-print", "-quit"]
    done = subprocess.run(argv, capture_output=True)
    if not done.stdout and any(b"/wrk" not in line for line in done.stderr.splitlines()):
        raise CommandError(done.stderr.decode(errors="replace").partition("\n")[0], "", 1)
    return done.stdout.decode(errors="replace").strip() or None
