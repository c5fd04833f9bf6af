"""A process that stays above all of a job's processes, so that they can all be found.

Agents start commands in sessions of their own and leave daemons behind, so no process group holds them. As a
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
        for number in {int(name) for name in os.listdir("/proc/self/fd")} - {0, 1, 2, report, *streams}:
            with suppress(OSError):
                os.close(number)
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        try:
            child = spawn()
        except (OSError, ValueError) as error:
            os.write(streams[2], f"could not start: {error}\n".encode(errors="replace"))
            os.write(report, b"0\n127\n")
            raise
        for number in streams:
            os.close(number)
        os.write(report, b"%d\n" % child)
        while True:
            pid, status = os.wait()  # Raises once no child is left.
            if pid == child:
                os.write(report, b"%d\n" % os.waitstatus_to_exitcode(status))
                os.close(report)
                child = 0
    finally:
        os._exit(0)


def exit_status_in(report: bytes) -> int:
    """As a shell gives it. A report with no exit code counts as a kill."""
    code = int(report.split()[1]) if report.count(b"\n") > 1 else -signal.SIGKILL
    return code if code >= 0 else 128 - code


def process_table() -> dict[int, list[bytes]]:
    """The fields of each /proc/PID/stat, from the state on."""
    table = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError), open(f"/proc/{name}/stat", "rb", buffering=0) as stat:
            if fields := stat.read(4096).rpartition(b")")[2].split():
                table[int(name)] = fields
    return table


def descendants(root: int, stopped: bool = True) -> list[int]:
    """Parents come before their children."""
    table = process_table()
    children: dict[int, list[int]] = {}
    for pid, fields in table.items():
        children.setdefault(int(fields[1]), []).append(pid)
    found = children.pop(root, [])
    for pid in found:
        found += children.pop(pid, [])
    return [pid for pid in found if stopped or table[pid][0] != b"T"]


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
