"""A running QEMU."""

import base64
import json
import os
import re
import socket
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from pathlib import Path

import anyio
import structlog
from anyio.to_thread import run_sync

from hopd.core.concurrency import task_group, until
from hopd.drivers.process import Process
from hopd.drivers.protocol import BoxSpec, DriverError
from hopd.drivers.qemu import folder
from hopd.drivers.qemu.command import CONSOLE_SIZE, backing_node
from hopd.drivers.qemu.hardware import Hardware
from hopd.drivers.qemu.monitor import Monitor
from hopd.drivers.qemu.ram import Ram
from hopd.drivers.qemu.ram_copy import RamCopy
from hopd.drivers.qemu.shared_ram import Origin, SharedRam
from hopd.drivers.sockets import connect_to
from hopd.system.files import sync

log = structlog.get_logger()

_OUT_OF_MEMORY = ("Out of memory and no killable processes", "System is deadlocked on memory")
_DISK_RETRY_INTERVAL = 5
_INTERNAL_ERROR = "QEMU stopped the box with an internal error"
_RESERVE_INTERVAL = 1
_MAX_LOG_SIZE = 256 * 1024
# QEMU prints this each time that a guest which shares its RAM frees some.
_REFUSED_DISCARD = re.compile(r"^.*ram_block_discard\w*: .*\n", re.MULTILINE)


class QemuMachine:
    def __init__(self, spec: BoxSpec, hardware: Hardware, monitor: Monitor, pid: int, ram: Ram) -> None:
        self.monitor = monitor
        self.pid = pid
        self.ram = ram
        self.origin: Origin | None = None
        """The saved memory that this VM was restored from. The reference keeps it alive for later copies to share."""
        self._spec = spec
        self._folder = spec.folder
        self._hardware = hardware
        self._process = Process(pid)
        self._console = b""
        self._reason = ""
        self._pause_lock = anyio.Lock()

    @classmethod
    async def find(cls, spec: BoxSpec) -> "QemuMachine | None":
        """Attaches to the box's QEMU, if it runs. Connecting to the monitor proves that the recorded pid is QEMU's."""
        try:
            monitor = Monitor(connect_to(spec.folder / "monitor.sock"))
        except (FileNotFoundError, ConnectionRefusedError):
            return None
        try:
            await monitor.connect()
        except BaseException as error:
            with anyio.CancelScope(shield=True):
                await monitor.close()
            if not isinstance(error, DriverError):
                raise
            if isinstance(error.__cause__, TimeoutError):
                await Process(_pid_in(spec.folder)).kill()
            return None
        pid = _pid_in(spec.folder)
        try:
            hardware = Hardware.decode((spec.folder / folder.HARDWARE).read_bytes())
        except (FileNotFoundError, ValueError):
            # Without its hardware record this VM could never be saved. It is killed rather than ignored, since a second
            # VM must not open its disk.
            await monitor.close()
            await Process(pid).kill()
            return None
        ram_class = SharedRam if (spec.folder / folder.SHARES_RAM).exists() else Ram
        ram = ram_class(spec.folder, pid, spec.memory_mb << 20)
        return cls(spec, hardware, monitor, pid, ram)

    async def connect(self) -> socket.socket:
        return connect_to(self._folder / "link.sock")

    async def wait(self) -> str:
        async with until(self._process.ended.wait), task_group() as group:
            group.start_soon(self._keep_disk_reserved)
            with suppress(DriverError):
                while (status := await self.monitor.status()) not in ("shutdown", "internal-error"):
                    if status == "io-error":
                        await self._retry_disk()
                    else:
                        await self.monitor.events.get()
                console = await self.console()
                if status == "shutdown":
                    self._reason = _explain_shutdown(console)
                else:
                    # After an internal error QEMU's process and sockets remain, but the VM can never run again.
                    self._reason = _internal_error_in_log(self._folder) or _INTERNAL_ERROR
                await self.kill()
            await anyio.sleep_forever()
        if not (self._folder / folder.DEVICES).exists():
            await run_sync(folder.delete_saved_memory, self._folder)
        # QEMU may crash while it reports an internal error, before its status can be read.
        return self._reason or _internal_error_in_log(self._folder) or "the VM's process was killed"

    async def _keep_disk_reserved(self) -> None:
        """Keeps enough disk space reserved for a suspend, and keeps QEMU's log short. Runs until it is cancelled."""
        while True:
            await anyio.sleep(_RESERVE_INTERVAL)
            async with self._pause_lock:
                # After a suspend the memory file holds saved RAM, and must not be resized.
                if not (self._folder / folder.DEVICES).exists():
                    await run_sync(self.ram.reserve_disk)
            _limit_qemu_log(self._folder)

    async def _retry_disk(self) -> None:
        """Resumes the guest after a short wait. QEMU pauses it when the host's disk is full, which loses nothing."""
        log.error("a box is paused until there is space on the host's disk", folder=str(self._folder))
        await anyio.sleep(_DISK_RETRY_INTERVAL)
        async with self._pause_lock:
            await self.monitor.resume()

    async def kill(self) -> None:
        await self._process.kill()

    async def resume(self) -> None:
        await run_sync(self.ram.drop_saved)
        await self.monitor.resume()

    async def suspend(self) -> None:
        async with self._pause_lock:
            try:
                await self.monitor.wait_for_link_close()
                await self.monitor.execute("stop")
                state = await self.ram.save_devices(self.monitor)
                await run_sync(self.ram.save)
                await run_sync(sync, self._folder / folder.DISK)
                await run_sync(folder.write_devices, self._folder, self._hardware, state)
            except (DriverError, OSError):
                await self.resume()
                raise
            await self.kill()

    async def save(self, target: Path, still: Callable[[], AbstractAsyncContextManager[None]], durable: bool) -> None:
        folder.share_layers(self._folder, target)
        layer = target / f"layer{len(folder.layers(target))}.qcow2"
        await run_sync(folder.make_disk, layer, self._spec.image.disk.stat().st_size)
        async with self._pause_lock, until(self._process.ended.wait):
            try:
                with self.ram.copying_to(target) as ram:
                    state = await self._copy_while_running(layer, ram, still)
            except BaseException:
                with anyio.CancelScope(shield=True), suppress(DriverError):
                    await self.monitor.resume()
                raise
            await run_sync(sync, layer)
            if durable:
                await run_sync(sync, target / folder.MEMORY)
            return await run_sync(folder.write_devices, target, self._hardware, state)
        raise DriverError("the box ended while it was being saved", "try again")

    async def _copy_while_running(
        self, layer: Path, ram: RamCopy, still: Callable[[], AbstractAsyncContextManager[None]]
    ) -> bytes:
        """Copies the disk and the RAM, and returns the devices' state.

        All the slow work is done before the guest is stopped.
        """

        def write_out_disks() -> None:
            """Syncs the disk and its copy ahead of QEMU.

            QEMU syncs both files while the guest is stopped, which takes as long as there is left to write.
            """
            sync(self._folder / folder.DISK)
            sync(layer)

        async with self.monitor.copying_disk(layer, backing_node(self._folder)) as complete_disk:
            await run_sync(write_out_disks)
            await run_sync(ram.start)
            await run_sync(ram.catch_up)
            async with still():
                try:
                    await self.monitor.execute("stop")
                    await complete_disk()
                    state = await self.ram.save_devices(self.monitor)
                    await run_sync(ram.catch_up)
                finally:
                    with anyio.CancelScope(shield=True):  # A save that is given up must not leave the guest stopped.
                        await self.monitor.resume()
        return state

    async def console(self) -> str:
        with suppress(DriverError):
            fresh = await self.monitor.execute("ringbuf-read", device="console", size=CONSOLE_SIZE, format="base64")
            self._console = (self._console + base64.b64decode(fresh))[-CONSOLE_SIZE:]
        # The registers and stack that follow a panic would push its cause out of sight.
        printed = re.sub(r"(Kernel panic - not syncing: .*\n)(?s:.*)", r"\1", self._console.decode(errors="replace"))
        return printed + read_qemu_log(self._folder)

    async def release(self) -> None:
        self.origin = None
        self._process.release()
        await self.monitor.close()


def read_qemu_log(home: Path) -> str:
    """Returns the start of what QEMU itself has printed. `home` is the box's folder."""
    with suppress(FileNotFoundError), open(home / "qemu.log", errors="replace") as printed:
        return _REFUSED_DISCARD.sub("", printed.read(2 * _MAX_LOG_SIZE))[:4096]
    return ""


def _limit_qemu_log(home: Path) -> None:
    with suppress(OSError):
        if (home / "qemu.log").stat().st_size > _MAX_LOG_SIZE:
            os.truncate(home / "qemu.log", 0)


def _pid_in(home: Path) -> int:
    """Returns QEMU's pid, as bubblewrap recorded it in the box's folder."""
    return int(json.loads((home / "sandbox.json").read_bytes())["child-pid"])


def _internal_error_in_log(home: Path) -> str:
    cause = re.search(r"KVM internal error.*|KVM: entry failed.*|kvm run failed.*", read_qemu_log(home))
    return f"{_INTERNAL_ERROR}: {cause[0][:200]}" if cause else ""


def _explain_shutdown(console: str) -> str:
    if any(sign in console for sign in _OUT_OF_MEMORY):
        return "the box ran out of memory"
    if "Kernel panic - not syncing: " in console and "reboot: Power down" not in console:
        after_last_panic = console.rpartition("not syncing: ")[2]
        cause = after_last_panic.partition("\n")[0].strip()
        return f"the box's kernel panicked: {cause[:200]}"
    if "reboot: Restarting" in console:
        return "the box was restarted from inside"
    return "the box was powered off"
