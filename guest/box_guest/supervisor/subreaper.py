"""A process that stays above all of a job's processes, so that they can all be found.

Agents start commands in Unix sessions of their own and leave daemons behind, so no process group holds them. As a
child subreaper, this process inherits each of the job's orphans, which would otherwise go to the supervisor.
"""

import asyncio
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

_PR_SET_CHILD_SUBREAPER = 36
_KILL_ROUNDS = 200


def fork_subreaper(spawn: Callable[[], int], streams: tuple[int, int, int], report: int) -> int:
    """Forks the subreaper, which writes two lines to `report`: its child's pid, and later that child's exit code."""
    pid = os.fork()
    if pid == 0:
        _run_subreaper(spawn, streams, report)
    return pid


def _run_subreaper(spawn: Callable[[], int], streams: tuple[int, int, int], report: int) -> NoReturn:
    try:
        import ctypes

        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        inherited = {int(name) for name in os.listdir("/proc/self/fd")}
        for descriptor in inherited - {0, 1, 2, report, *streams}:
            with suppress(OSError):
                os.close(descriptor)
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        try:
            child = spawn()
        except (OSError, ValueError) as error:
            os.write(streams[2], f"could not start: {error}\n".encode(errors="replace"))
            os.write(report, b"0\n127\n")
            raise
        for descriptor in streams:
            os.close(descriptor)
        os.write(report, b"%d\n" % child)
        while True:
            pid, status = os.wait()  # This raises once no child is left, which ends the subreaper.
            if pid == child:
                os.write(report, b"%d\n" % os.waitstatus_to_exitcode(status))
                os.close(report)
                child = 0
    finally:
        os._exit(0)


def exit_status_in(report: bytes) -> int:
    """Returns the exit status in a subreaper's report, as a shell would give it: 128 plus the number for a signal.

    A report with no exit code counts as a kill.
    """
    code = int(report.split()[1]) if report.count(b"\n") > 1 else -signal.SIGKILL
    return code if code >= 0 else 128 - code


def process_table() -> dict[int, list[bytes]]:
    """Returns the fields of each process's /proc/PID/stat, by pid. Field 0 is its state, and field 1 its parent."""
    table = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError), open(f"/proc/{name}/stat", "rb", buffering=0) as stat:
            after_name = stat.read(4096).rpartition(b")")[2]
            if fields := after_name.split():
                table[int(name)] = fields
    return table


def descendants(root: int, stopped: bool = True) -> list[int]:
    """Returns the pids of the processes under `root`, with parents before their children.

    If `stopped` is false, processes that are stopped are left out.
    """
    table = process_table()
    children: dict[int, list[int]] = {}
    for pid, fields in table.items():
        children.setdefault(int(fields[1]), []).append(pid)
    pids = children.pop(root, [])
    for pid in pids:  # The list grows as it is walked, so the loop reaches every generation.
        pids += children.pop(pid, [])
    return [pid for pid in pids if stopped or table[pid][0] != b"T"]


def send_signal(pids: list[int], number: signal.Signals) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


async def kill_all_under(subreaper: int, gone: asyncio.Future[int]) -> None:
    """Kills all descendants. It repeats, because a process can fork between being listed and being killed."""
    for _ in range(_KILL_ROUNDS):
        if gone.done():
            return
        send_signal(descendants(subreaper), signal.SIGKILL)
        await asyncio.wait([gone], timeout=0.05)
