"""Starts QEMU, and chooses between KVM and emulation."""

import os
import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import anyio

from hopd.catalog.builds import Image
from hopd.drivers.protocol import BoxSpec, Capabilities, DriverConfig, DriverError, Readiness
from hopd.drivers.qemu.command import qemu_command
from hopd.drivers.qemu.initrd import make_initrd
from hopd.drivers.qemu.machine import QemuMachine, complaints
from hopd.drivers.sockets import listen_at
from hopd.files import sync
from hopd.programs import find_program
from hopd.sandbox import hand_over

_PROBE_DEADLINE = 15


class QemuDriver:
    capabilities = Capabilities(isolation="QEMU microvm", own_kernel=True, keeps_memory=True)

    def __init__(self, config: DriverConfig) -> None:
        self._config = config
        self._accel = "tcg"

    def check_host(self) -> None:
        find_program("qemu-system-x86_64")
        find_program("qemu-img")

    async def prepare(self, image: Image | None) -> Readiness:
        obstacle = "--accel is tcg" if self._config.accel == "tcg" else await self._obstacle_to_kvm(image)
        if obstacle is None:
            self._accel = "kvm"
            return Readiness(isolation="QEMU microvm on KVM")
        if self._config.accel == "kvm":
            raise DriverError(f"KVM cannot be used: {obstacle}", "mend that, or use --accel auto for emulation")
        return Readiness(
            isolation="QEMU microvm, emulated",
            notice=f"boxes are emulated, and so many times slower than on KVM, because {obstacle}",
        )

    async def _obstacle_to_kvm(self, image: Image | None) -> str | None:
        """On some hosts /dev/kvm opens and even makes a VM, yet no kernel boots. Only a boot is proof."""
        if not re.search(r"^flags\s*:.* (vmx|svm)\b", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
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
                await self._discard(spec, machine)

    async def _discard(self, spec: BoxSpec, machine: QemuMachine | None) -> None:
        if machine:
            await machine.kill()
            await machine.release()
        shutil.rmtree(spec.folder, ignore_errors=True)

    async def start(self, spec: BoxSpec) -> QemuMachine:
        return await self._launch(spec, self._accel)

    async def _launch(self, spec: BoxSpec, accel: str) -> QemuMachine:
        await anyio.to_thread.run_sync(_spawn, spec, accel)
        machine = await QemuMachine.find(spec.folder)
        if machine is None:
            raise DriverError("QEMU would not start", "mend what it says below", detail=complaints(spec.folder))
        return machine

    async def adopt(self, spec: BoxSpec) -> QemuMachine | None:
        return await QemuMachine.find(spec.folder)

    async def destroy(self, spec: BoxSpec) -> None:
        """A VM has nothing outside its folder."""


def _spawn(spec: BoxSpec, accel: str) -> None:
    _ensure_disk(spec)
    (spec.folder / "initrd").write_bytes(make_initrd(spec.image))
    hand_over(spec.folder / "initrd")
    with (
        listen_at(spec.folder / "monitor.sock") as monitor,
        listen_at(spec.folder / "link.sock") as link,
        open(spec.folder / "sandbox.json", "wb") as info,
        open(spec.folder / "qemu.log", "wb") as log,
    ):
        descriptors = {"monitor": monitor.fileno(), "link": link.fileno(), "info": info.fileno()}
        # setsid forks, so the VM is nobody's child and outlives the daemon.
        subprocess.run(
            [find_program("setsid"), "--fork", *qemu_command(spec, accel, **descriptors)],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env={},
            cwd="/",
            pass_fds=list(descriptors.values()),
            check=False,
        )


def _ensure_disk(spec: BoxSpec) -> None:
    disk, draft = spec.folder / "disk.qcow2", spec.folder / "disk.draft"
    if disk.exists():
        return
    size = str(spec.image.disk.stat().st_size)
    made = subprocess.run([find_program("qemu-img"), "create", "-qf", "qcow2", draft, size], capture_output=True)
    if made.returncode != 0:
        cause = made.stderr.decode(errors="replace").strip().rpartition(": ")[2]
        raise DriverError(f"the box's disk could not be made: {cause}", "free some space on the daemon's host")
    hand_over(draft)
    draft.rename(disk)
    sync(spec.folder)
