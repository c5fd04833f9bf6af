"""Ends the processes that a build's step leaves behind, as the end of a step's container does in Docker."""

import ctypes
import os
import signal
import subprocess
from contextlib import suppress

from box_guest.supervisor.subreaper import descendants, send_signal

_PR_SET_CHILD_SUBREAPER = 36
_PAUSE = 0.2


def inherit_orphans() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def wait_and_clear_up(buildah: subprocess.Popen[bytes], spared: int | None) -> int:
    """Waits for buildah and returns its exit status. Meanwhile it ends what each finished step has left running.

    The process `spared` and those under it are left alone.
    """
    while buildah.returncode is None:
        with suppress(subprocess.TimeoutExpired):
            buildah.wait(_PAUSE)
        steps = {pid: _step_of(pid) for pid in descendants(os.getpid())}
        wanted = {buildah.pid, *descendants(buildah.pid)}
        if spared:
            wanted |= {spared, *descendants(spared)}
        running = {steps.get(pid) for pid in wanted} - {b""}
        send_signal([pid for pid, step in steps.items() if pid not in wanted and step not in running], signal.SIGKILL)
    return buildah.returncode


def _step_of(pid: int) -> bytes:
    """Returns a value that the processes of one step share, or no bytes once that step's mounts have gone.

    Each step has mounts of its own, so the value is the id of the first. Root in a container may not read the link
    that names another user's mount namespace.
    """
    try:
        with open(f"/proc/{pid}/mountinfo", "rb") as mounts:
            return mounts.readline().partition(b" ")[0]
    except OSError:
        return b""
