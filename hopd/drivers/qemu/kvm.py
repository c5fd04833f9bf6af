"""Finds out whether KVM works.

On some hosts /dev/kvm opens and even makes a VM, yet no kernel boots. So only a boot is proof.
"""

import json
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

import anyio

from hopd.core.concurrency import task_group
from hopd.drivers.protocol import DriverError
from hopd.drivers.qemu.hardware import cpu_flags
from hopd.drivers.qemu.machine import QemuMachine
from hopd.system.files import write_atomically

SILENCE_LIMIT = 60
"""The seconds for which a trial VM may print nothing before it counts as hung.

A boot that works prints far more often than this, even on KVM inside an emulated machine.
"""
_POLL_INTERVAL = 0.25
_CONSOLE_LINES = 15


def check_kvm_is_offered() -> None:
    if not {"vmx", "svm"} & set(cpu_flags()):
        raise DriverError("this CPU offers no virtualisation (no vmx or svm flag)")
    if not os.access("/dev/kvm", os.R_OK | os.W_OK):
        raise DriverError("/dev/kvm cannot be opened (is this user in the kvm group?)")


async def probe_once(verdict_file: Path, qemu_version: str, probe: Callable[[], Awaitable[None]]) -> None:
    """Runs the probe, or repeats its last verdict.

    A pass holds until the host reboots or QEMU changes. A failure holds only for this process, which a reload keeps.
    So an operator who has mended KVM need only restart the daemon.
    """
    host = Path("/proc/sys/kernel/random/boot_id").read_text() + qemu_version
    with suppress(FileNotFoundError, ValueError):
        last = json.loads(verdict_file.read_bytes())
        if last["host"] == host and "failure" not in last:
            return
        if last["host"] == host and last["pid"] == os.getpid():
            raise DriverError(last["failure"], detail=last["console"])
    verdict = {"host": host, "pid": os.getpid()}
    try:
        await probe()
    except DriverError as error:
        _save_verdict(verdict_file, verdict | {"failure": error.message, "console": error.detail})
        raise
    _save_verdict(verdict_file, verdict)


def _save_verdict(verdict_file: Path, verdict: dict[str, object]) -> None:
    with suppress(OSError):  # The cache is optional, since the daemon must be able to start on a full disk.
        write_atomically(verdict_file, json.dumps(verdict).encode())


async def await_boot(machine: QemuMachine, silence_limit: float) -> None:
    """Returns when the guest speaks on its link, however long that takes.

    Raises DriverError if the guest ends or hangs first.
    """

    async def fail_on(watch: Callable[[], Awaitable[str]]) -> None:
        cause = await watch()
        console = await machine.console()
        last_lines = console.strip().splitlines()[-_CONSOLE_LINES:]
        raise DriverError(f"a trial VM did not boot on it ({cause})", detail="\n".join(last_lines))

    async def wait_for_hang() -> str:
        await _wait_for_silence(machine, silence_limit)
        return f"it printed nothing for {silence_limit:g}s"

    async with task_group() as group:
        group.start_soon(fail_on, machine.wait)
        group.start_soon(fail_on, wait_for_hang)
        with suppress(OSError), await machine.connect() as link:
            await anyio.wait_readable(link)
            if link.recv(1):
                group.cancel_scope.cancel()


async def _wait_for_silence(machine: QemuMachine, limit: float) -> None:
    """Returns once the console has not changed for `limit` seconds. Time that QEMU queued for a CPU is not counted."""
    last_console = ""
    changed_at = anyio.current_time()
    queued_at_change = 0.0
    while True:
        elapsed = anyio.current_time() - changed_at
        queued = _time_queued(machine.pid) - queued_at_change
        if elapsed - queued >= limit:
            return
        await anyio.sleep(_POLL_INTERVAL)
        console = await machine.console()
        if console != last_console:
            last_console = console
            changed_at = anyio.current_time()
            queued_at_change = _time_queued(machine.pid)


def _time_queued(pid: int) -> float:
    """Returns the seconds that the process's most starved thread has spent ready to run but waiting for a CPU."""
    waits = [0]
    with suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):
                nanoseconds = (thread / "schedstat").read_text().split()[1]
                waits.append(int(nanoseconds))
    return max(waits) / 1e9
