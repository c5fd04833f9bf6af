"""Starts QEMU, and chooses between KVM and emulation."""

import inspect
import re
import shutil
import subprocess
from contextlib import suppress
from functools import partial
from pathlib import Path

import anyio
import structlog

from hopd.catalog.image import Image
from hopd.core.sizes import format_size
from hopd.drivers.cluster import NoRoomError
from hopd.drivers.protocol import BoxSpec, Capabilities, DriverConfig, DriverError, Readiness
from hopd.drivers.qemu import command, folder, kvm
from hopd.drivers.qemu.command import qemu_command
from hopd.drivers.qemu.hardware import Hardware, cpu_flags
from hopd.drivers.qemu.initrd import INIT_SCRIPT, make_initrd
from hopd.drivers.qemu.machine import QemuMachine, read_qemu_log
from hopd.drivers.qemu.shared_ram import Origins
from hopd.drivers.sockets import listen_at
from hopd.system.files import write_atomically
from hopd.system.memory import spare_memory
from hopd.system.programs import find_program

log = structlog.get_logger()


class QemuDriver:
    capabilities = Capabilities(isolation="QEMU microvm", own_kernel=True, keeps_memory=True, mounts_tools=True)

    def __init__(self, config: DriverConfig) -> None:
        self._config = config
        self._accel = "tcg"
        self._series = ""
        """QEMU's major and minor version, such as 10.1."""
        self._origins = Origins()
        self._may_share = config.shares_memory
        """Whether copies may share RAM. It becomes False if this host keeps the daemon from reading QEMU's memory."""

    def check_host(self) -> None:
        find_program("qemu-system-x86_64")
        find_program("qemu-img")

    async def prepare(self, image: Image | None) -> Readiness:
        queried = await anyio.run_process([find_program("qemu-system-x86_64"), "--version"])
        version = queried.stdout.decode()
        # Saved memory is tied only to QEMU's major.minor, so it survives a patch release. Templates are cheap to
        # rebuild, so the fingerprint has the full version.
        series = re.search(r"\d+\.\d+", version)
        self._series = series[0] if series else ""
        kvm_error = ""
        try:
            await self._check_kvm(image, version)
        except DriverError as error:
            kvm_error = error.message
            if self._config.accel == "kvm":
                hint = "mend that, or use --accel auto for emulation"
                raise DriverError(f"KVM cannot be used: {kvm_error}", hint, detail=error.detail) from None
            if error.detail:
                log.warning("the end of the trial VM's console", console=error.detail)
        self._accel = "tcg" if kvm_error else "kvm"
        hardware = Hardware.for_new_vm(self._accel, self._series)
        fingerprint = f"{hardware}{cpu_flags()}{version}{INIT_SCRIPT}{inspect.getsource(command)}"
        if kvm_error:
            notice = f"boxes are emulated, and so many times slower than on KVM, because {kvm_error}"
            return Readiness(isolation="QEMU microvm, emulated", notice=notice, fingerprint=fingerprint)
        return Readiness(isolation="QEMU microvm on KVM", fingerprint=fingerprint)

    async def _check_kvm(self, image: Image | None, qemu_version: str) -> None:
        """Raises DriverError, with the reason, if boxes should not run on KVM."""
        if self._config.accel == "tcg":
            raise DriverError("--accel is tcg")
        kvm.check_kvm_is_offered()
        if image:
            await kvm.probe_once(self._config.folder / "kvm.json", qemu_version, partial(self.probe, image, "kvm"))
        elif self._config.accel != "kvm":
            raise DriverError("no image is built to try KVM with; restart once one is")

    async def probe(self, image: Image, accel: str, silence_limit: float = kvm.SILENCE_LIMIT) -> None:
        """Boots a trial VM, and raises DriverError if that fails."""
        spec = BoxSpec(folder=self._config.folder / "probe", image=image, cpus=1, memory_mb=512)
        leftover = await self.adopt(spec)
        await self._discard(spec, leftover)
        spec.folder.mkdir(parents=True)
        machine = None
        try:
            machine = await self._boot(spec, accel)
            await kvm.await_boot(machine, silence_limit)
        except OSError as error:
            raise DriverError(f"a trial VM could not be started ({error.strerror})") from error
        finally:
            with anyio.CancelScope(shield=True):
                if machine is None:
                    # A launch that was cancelled may have left a VM running.
                    machine = await self.adopt(spec)
                await self._discard(spec, machine)

    async def _discard(self, spec: BoxSpec, machine: QemuMachine | None) -> None:
        if machine:
            await _kill_and_release(machine)
        shutil.rmtree(spec.folder, ignore_errors=True)

    async def start(self, spec: BoxSpec) -> QemuMachine:
        return await self._boot(spec, self._accel)

    async def _boot(self, spec: BoxSpec, accel: str) -> QemuMachine:
        hardware = Hardware.for_new_vm(accel, self._series, has_tools=bool(spec.image.tools))
        return await self._launch(spec, hardware)

    async def _launch(
        self, spec: BoxSpec, hardware: Hardware, restoring: bool = False, origin: int | None = None
    ) -> QemuMachine:
        await anyio.to_thread.run_sync(_spawn, spec, hardware, restoring, origin)
        machine = await QemuMachine.find(spec)
        if machine is None:
            raise DriverError("QEMU would not start", "mend what QEMU says below", detail=read_qemu_log(spec.folder))
        return machine

    async def clone(self, saved: Path, spec: BoxSpec) -> None:
        def share() -> None:
            folder.share_layers(saved, spec.folder)
            if (saved / folder.MEMORY).exists():
                folder.share_memory(saved, spec.folder)

        await anyio.to_thread.run_sync(share)

    def has_memory(self, spec: BoxSpec) -> bool:
        return (spec.folder / folder.DEVICES).exists()

    async def restore(self, spec: BoxSpec) -> QemuMachine | None:
        try:
            hardware, state = folder.read_devices(spec.folder)
            saved_size = (spec.folder / folder.MEMORY).stat().st_size
        except (ValueError, FileNotFoundError) as error:
            log.warning("saved memory is damaged", cause=str(error))
            return None
        # KVM may come back, so refuse rather than discard the saved memory.
        if hardware.accel == "kvm" and self._accel != "kvm":
            raise DriverError("the box was saved under KVM, which is not in use now", "mend that, or use restart")
        missing = hardware.missing_on_this_host(self._series)
        if missing or saved_size != spec.memory_mb << 20:
            log.warning("saved memory does not suit this host", missing=missing)
            return None
        try:
            machine = await self._launch_with_memory(spec, hardware)
        except ValueError as error:
            log.warning("saved memory is damaged", cause=str(error))
            return None
        try:
            await machine.monitor.load_devices(state)
            await machine.resume()
        except DriverError as error:
            log.warning("saved memory did not load", cause=error.message, qemu=read_qemu_log(spec.folder))
            await _kill_and_release(machine)
            return None
        return machine

    async def _launch_with_memory(self, spec: BoxSpec, hardware: Hardware) -> QemuMachine:
        """Starts a paused QEMU whose RAM is the box's saved memory, shared with other copies where that pays.

        Raises ValueError if the saved memory is damaged.
        """
        origin = self._origins.of(spec.folder) if self._may_share else None
        shared = origin if origin and origin.has_copies else None
        if shared is None or shared.memfd is None:
            _check_room(spec.folder)
        memfd = await shared.sealed(spec.folder / folder.MEMORY) if shared else None
        machine = await self._launch(spec, hardware, restoring=True, origin=memfd)
        try:
            await anyio.to_thread.run_sync(machine.ram.load)
        except (DriverError, OSError, ValueError) as error:
            await _kill_and_release(machine)
            sharing_is_forbidden = shared is not None and isinstance(error, PermissionError)
            if not sharing_is_forbidden:
                raise
            log.warning("copies will not share memory, since this host keeps hopd from reading QEMU's")
            self._may_share = False
            return await self._launch_with_memory(spec, hardware)
        machine.origin = origin
        return machine

    async def adopt(self, spec: BoxSpec) -> QemuMachine | None:
        if machine := await QemuMachine.find(spec):
            with suppress(DriverError):
                # A VM that was still being restored has changed nothing, so kill it. It can be restored again.
                if await machine.monitor.status() != "inmigrate":
                    await machine.resume()
                    return machine
            await _kill_and_release(machine)
        return None

    async def destroy(self, spec: BoxSpec) -> None:
        """Does nothing, since a VM has nothing outside its folder."""


def _check_room(saved: Path) -> None:
    """Raises NoRoomError if the saved memory in this folder would not fit in the host's spare memory."""
    files = (saved / folder.MEMORY, saved / folder.CHANGES)
    used = sum(path.stat().st_blocks * 512 for path in files if path.exists())
    if used > spare_memory():
        hint = "suspend another box, or free memory there"
        raise NoRoomError(f"the host has no room for the box's {format_size(used)} of saved memory", hint)


async def _kill_and_release(machine: QemuMachine) -> None:
    await machine.kill()
    await machine.release()


def _spawn(spec: BoxSpec, hardware: Hardware, restoring: bool, origin: int | None) -> None:
    """Prepares the box's files and sockets, and starts QEMU without waiting for it to answer."""
    if not (spec.folder / folder.DISK).exists():
        folder.make_disk(spec.folder / folder.DISK, spec.image.disk.stat().st_size)
    if not restoring:
        folder.delete_saved_memory(spec.folder)
        write_atomically(spec.folder / folder.INITRD, make_initrd(spec.image.tools or spec.image), mode=0o444)
    # The hardware record is read only while the VM runs, so it need not survive a power cut.
    (spec.folder / folder.HARDWARE).write_bytes(hardware.encode())
    (spec.folder / folder.SHARES_RAM).unlink(missing_ok=True)
    if origin is not None:
        (spec.folder / folder.SHARES_RAM).touch()
    (spec.folder / "qemu.log").unlink(missing_ok=True)
    with (
        listen_at(spec.folder / "monitor.sock") as monitor,
        listen_at(spec.folder / "link.sock") as link,
        open(spec.folder / "sandbox.json", "wb") as info,
        open(spec.folder / "qemu.log", "ab") as printed,
    ):
        descriptors = {"monitor": monitor.fileno(), "link": link.fileno(), "info": info.fileno()}
        if origin is not None:
            descriptors["origin"] = origin
        # setsid forks, so the VM is nobody's child and outlives the daemon.
        subprocess.run(
            [find_program("setsid"), "--fork", *qemu_command(spec, hardware, restoring=restoring, **descriptors)],
            stdin=subprocess.DEVNULL,
            stdout=printed,
            stderr=printed,
            env={},
            cwd="/",
            pass_fds=list(descriptors.values()),
            check=False,
        )
