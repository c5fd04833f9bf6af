"""Starts QEMU, and chooses between KVM and emulation."""

import inspect
import os
import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import anyio
import structlog

from hopd.catalog.image import Image
from hopd.drivers.protocol import BoxSpec, Capabilities, DriverConfig, DriverError, Readiness
from hopd.drivers.qemu import command, folder
from hopd.drivers.qemu.command import qemu_command
from hopd.drivers.qemu.initrd import INIT_SCRIPT, make_initrd
from hopd.drivers.qemu.machine import QemuMachine, complaints
from hopd.drivers.sockets import listen_at
from hopd.files import write_atomically
from hopd.programs import find_program

log = structlog.get_logger()

_PROBE_DEADLINE = 15


class QemuDriver:
    capabilities = Capabilities(isolation="QEMU microvm", own_kernel=True, keeps_memory=True)

    def __init__(self, config: DriverConfig) -> None:
        self._config = config
        self._accel = "tcg"
        self._compatibility = ""

    def check_host(self) -> None:
        find_program("qemu-system-x86_64")
        find_program("qemu-img")

    async def prepare(self, image: Image | None) -> Readiness:
        obstacle = "--accel is tcg" if self._config.accel == "tcg" else await self._obstacle_to_kvm(image)
        if obstacle and self._config.accel == "kvm":
            raise DriverError(f"KVM cannot be used: {obstacle}", "mend that, or use --accel auto for emulation")
        self._accel = "tcg" if obstacle else "kvm"
        version = (await anyio.run_process([find_program("qemu-system-x86_64"), "--version"])).stdout.decode()
        # A box's memory is worth trying under a patched QEMU. A template is cheap to make again.
        series = re.findall(r"\d+\.\d+", version)[:1]
        self._compatibility = " ".join(
            [self._accel, *(f"qemu-{it}" for it in series), *(() if obstacle else _cpu_flags())]
        )
        return Readiness(
            isolation="QEMU microvm, emulated" if obstacle else "QEMU microvm on KVM",
            notice=f"boxes are emulated, and so many times slower than on KVM, because {obstacle}" if obstacle else "",
            fingerprint=self._compatibility + str(_cpu_flags()) + version + INIT_SCRIPT + inspect.getsource(command),
        )

    async def _obstacle_to_kvm(self, image: Image | None) -> str | None:
        """On some hosts /dev/kvm opens and even makes a VM, yet no kernel boots. Only a boot is proof."""
        if not {"vmx", "svm"} & set(_cpu_flags()):
            return "this CPU offers no virtualisation (no vmx or svm flag)"
        if not os.access("/dev/kvm", os.R_OK | os.W_OK):
            return "/dev/kvm cannot be opened (is this user in the kvm group?)"
        if image is None:
            return None if self._config.accel == "kvm" else "no image is built to try KVM with; restart once one is"
        return None if await self.boots(image, "kvm") else "a trial VM did not boot on it"

    async def boots(self, image: Image, accel: str, deadline: float = _PROBE_DEADLINE) -> bool:
        spec = BoxSpec(folder=self._config.folder / "probe", image=image, cpus=1, memory_mb=512)
        await self._discard(spec, await self.adopt(spec))
        spec.folder.mkdir(parents=True)
        machine = None
        try:
            with anyio.move_on_after(deadline), suppress(DriverError, OSError):
                machine = await self._launch(spec, accel)
                with await machine.connect() as link:
                    await anyio.wait_readable(link)
                    return bool(link.recv(1))
            return False
        finally:
            with anyio.CancelScope(shield=True):
                await self._discard(spec, machine or await self.adopt(spec))  # The deadline may fall in mid-launch.

    async def _discard(self, spec: BoxSpec, machine: QemuMachine | None) -> None:
        if machine:
            await _end(machine)
        shutil.rmtree(spec.folder, ignore_errors=True)

    async def start(self, spec: BoxSpec) -> QemuMachine:
        return await self._launch(spec, self._accel)

    async def _launch(self, spec: BoxSpec, accel: str, restoring: bool = False) -> QemuMachine:
        await anyio.to_thread.run_sync(_spawn, spec, accel, restoring)
        machine = await QemuMachine.find(spec, self._compatibility)
        if machine is None:
            raise DriverError("QEMU would not start", "mend what it says below", detail=complaints(spec.folder))
        return machine

    async def clone(self, saved: Path, spec: BoxSpec) -> None:
        def copy() -> None:
            folder.share_constants(saved, spec.folder)
            if (saved / folder.MEMORY).exists():
                folder.copy_memory(saved, spec.folder)
                shutil.copyfile(saved / folder.DEVICES, spec.folder / folder.DEVICES)

        await anyio.to_thread.run_sync(copy)

    def has_memory(self, spec: BoxSpec) -> bool:
        return (spec.folder / folder.DEVICES).exists()

    async def restore(self, spec: BoxSpec) -> QemuMachine | None:
        fingerprint, state = folder.read_devices(spec.folder)
        memory, needed = spec.folder / folder.MEMORY, set(fingerprint.split())
        if "kvm" in needed and self._accel != "kvm":  # That may be passing, so the memory is kept.
            raise DriverError("the box was saved under KVM, which is not in use now", "mend that, or use restart")
        # A CPU may have gained features, as with a new kernel, but not lost any.
        if (
            not needed <= set(self._compatibility.split())
            or not memory.exists()
            or memory.stat().st_size != spec.memory_mb << 20
        ):
            return None
        machine = await self._launch(spec, self._accel, restoring=True)
        try:
            await machine.monitor.load_devices(state)
            await machine.carry_on()
        except DriverError as error:
            log.warning("saved memory did not load", cause=error.message, qemu=complaints(spec.folder))
            await _end(machine)
            return None
        return machine

    async def adopt(self, spec: BoxSpec) -> QemuMachine | None:
        if machine := await QemuMachine.find(spec, self._compatibility):
            with suppress(DriverError):
                # One that was still being restored has changed nothing, and can be restored again.
                if await machine.monitor.status() != "inmigrate":
                    await machine.carry_on()
                    return machine
            await _end(machine)
        return None

    async def destroy(self, spec: BoxSpec) -> None:
        """A VM has nothing outside its folder."""


async def _end(machine: QemuMachine) -> None:
    await machine.kill()
    await machine.release()


def _cpu_flags() -> list[str]:
    found = re.search(r"^flags\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return sorted(found[1].split()) if found else []


def _spawn(spec: BoxSpec, accel: str, restoring: bool) -> None:
    if not (spec.folder / folder.DISK).exists():
        folder.make_disk(spec.folder / folder.DISK, spec.image.disk.stat().st_size)
    if not restoring:
        folder.make_memory(spec.folder, spec.memory_mb << 20)
        write_atomically(spec.folder / folder.INITRD, make_initrd(spec.image), mode=0o444)
    with (
        listen_at(spec.folder / "monitor.sock") as monitor,
        listen_at(spec.folder / "link.sock") as link,
        open(spec.folder / "sandbox.json", "wb") as info,
        open(spec.folder / "qemu.log", "wb") as printed,
    ):
        descriptors = {"monitor": monitor.fileno(), "link": link.fileno(), "info": info.fileno()}
        # setsid forks, so the VM is nobody's child and outlives the daemon.
        subprocess.run(
            [find_program("setsid"), "--fork", *qemu_command(spec, accel, restoring=restoring, **descriptors)],
            stdin=subprocess.DEVNULL,
            stdout=printed,
            stderr=printed,
            env={},
            cwd="/",
            pass_fds=list(descriptors.values()),
            check=False,
        )
