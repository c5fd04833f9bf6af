"""Starts and finds containers with runc."""

import hashlib
import json
import os
import shutil
import signal
import socket
import subprocess
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from pathlib import Path

import anyio

from hopd.catalog.image import Image
from hopd.drivers.container.bundle import STAGE, runc_config
from hopd.drivers.container.rootfs import unpacked
from hopd.drivers.guest_package import guest_files
from hopd.drivers.process import Process
from hopd.drivers.protocol import BoxSpec, Capabilities, DriverConfig, DriverError, Readiness
from hopd.drivers.sockets import connect_to, listen_at
from hopd.system.confinement import FIRST_BOX_ID
from hopd.system.files import last_error_in, sync_file_system
from hopd.system.programs import find_program

# This script mounts a box's files and then becomes runc. Its arguments are the image's folder, the tools' folder or "",
# and runc's command. Its standard input is the link's listening socket, which it passes on as descriptor 3.
#
# - It runs in a mount namespace of its own, so that the host never has a mount to clean up.
# - The mounts are under STAGE, since the container's root user cannot pass through the state folder.
# - The box's own paths are relative, since overlay options cannot quote a comma.
# - box-guest is copied, since runc cannot make a bind read-only if its source is mounted nodev, as /home often is.
# - The tools are an overlay for the same reason. With no upper layer, they cannot be made writable.
_LAUNCH = f"""
set -e
mount -t tmpfs -o mode=755,size=8m stage {STAGE}
mkdir {STAGE}/root
ln -s "$1" {STAGE}/image
mknod -m 666 {STAGE}/fuse c 10 229
cp -r handover {STAGE}/
mount -t overlay -o lowerdir={STAGE}/image,upperdir=disk,workdir=work,nodev,index=off,metacopy=off box {STAGE}/root
if [ -n "$2" ]; then
    mkdir {STAGE}/tools {STAGE}/nothing
    ln -s "$2" {STAGE}/tools-image
    mount -t overlay -o lowerdir={STAGE}/tools-image:{STAGE}/nothing,nodev tools {STAGE}/tools
fi
shift 2
exec "$@" 3<&0 </dev/null
"""
# runc's state is under /run, so that a reboot clears it along with the containers.
_RUNC_STATE = "/run/hopd-runc"
_CONSOLE_SIZE = 16 * 1024
_LAUNCH_TIMEOUT = 120


class ContainerMachine:
    def __init__(self, driver: "ContainerDriver", spec: BoxSpec, pid: int) -> None:
        self._driver = driver
        self._spec = spec
        self._process = Process(pid)

    async def connect(self) -> socket.socket:
        return connect_to(self._spec.folder / "link.sock")

    async def wait(self) -> str:
        await self._process.ended.wait()
        out_of_memory = _ran_out_of_memory(container_name(self._spec.folder))
        await self._driver.destroy(self._spec)
        if "reboot: Power down" in await self.console():
            return "the box was powered off"
        return "the box ran out of memory" if out_of_memory else "the box's first process was killed"

    async def kill(self) -> None:
        await self._process.kill()

    async def suspend(self) -> None:
        await self.kill()

    async def save(self, target: Path, still: Callable[[], AbstractAsyncContextManager[None]], durable: bool) -> None:
        """Copies the box's disk. The box is frozen meanwhile, so that it cannot swap a folder for a symlink."""
        name = container_name(self._spec.folder)
        try:
            paused = await anyio.run_process(_runc("pause", name), check=False)
            if paused.returncode != 0:
                raise DriverError("the box could not be frozen", "try again when it is less busy")
            await _copy_disk(self._spec.folder, target)
        finally:
            with anyio.CancelScope(shield=True):
                await anyio.run_process(_runc("resume", name), check=False)
        if durable:
            await sync_file_system(target)

    async def console(self) -> str:
        return _console(self._spec)

    async def release(self) -> None:
        self._process.release()


class ContainerDriver:
    capabilities = Capabilities(
        isolation="runc container on the host's kernel",
        own_kernel=False,
        keeps_memory=False,
        needs_root=True,
        mounts_tools=True,
    )

    def __init__(self, config: DriverConfig) -> None:
        self._config = config

    def check_host(self) -> None:
        if os.geteuid() != 0:
            raise DriverError("the container driver needs a daemon that runs as root", "use sudo, or --driver vm")
        for program in ("runc", "debugfs", "unshare"):
            find_program(program)

    async def prepare(self, image: Image | None) -> Readiness:
        return Readiness(
            isolation=self.capabilities.isolation,
            notice="boxes share this host's kernel, so a flaw in it could let one out; --driver vm is safer",
        )

    async def start(self, spec: BoxSpec) -> ContainerMachine:
        await self.destroy(spec)
        await anyio.to_thread.run_sync(self._launch, spec)
        pid = int((spec.folder / "pid").read_text())
        return ContainerMachine(self, spec, pid)

    def _launch(self, spec: BoxSpec) -> None:
        root = unpacked(spec.image)
        tools = unpacked(spec.image.tools) if spec.image.tools else ""
        Path(STAGE).mkdir(exist_ok=True)
        for name in ("disk", "work"):
            (spec.folder / name).mkdir(exist_ok=True)
        os.chown(spec.folder / "disk", FIRST_BOX_ID, FIRST_BOX_ID)
        (spec.folder / "disk").chmod(0o755)
        _write_guest_package(spec.folder / "handover")
        container = container_name(spec.folder)
        (spec.folder / "config.json").write_text(json.dumps(runc_config(spec, container)))
        runc = _runc("run", "--detach", "--no-new-keyring", "--preserve-fds=1", "--pid-file=pid", container)
        time_limit = [find_program("timeout"), "--signal=KILL", str(_LAUNCH_TIMEOUT)]
        (spec.folder / "console").unlink(missing_ok=True)
        with listen_at(spec.folder / "link.sock") as link, open(spec.folder / "console", "ab") as console:
            script = ["sh", "-c", _LAUNCH, "sh", str(root), str(tools), *runc]
            launched = subprocess.run(
                [*time_limit, find_program("unshare"), "--mount", *script],
                stdin=link.fileno(),
                stdout=console,
                stderr=console,
                cwd=spec.folder,
                env={"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"},
                start_new_session=True,
                umask=0o022,
            )
        if launched.returncode == -signal.SIGKILL:
            raise DriverError(
                f"runc did not start the container within {_LAUNCH_TIMEOUT}s", "try again", detail=_console(spec)
            )
        if launched.returncode != 0:
            raise DriverError("the container would not start", "mend what runc says below", detail=_console(spec))

    async def clone(self, saved: Path, spec: BoxSpec) -> None:
        await _copy_disk(saved, spec.folder)
        await sync_file_system(spec.folder)

    def has_memory(self, spec: BoxSpec) -> bool:
        return False

    async def restore(self, spec: BoxSpec) -> None:
        return None

    async def adopt(self, spec: BoxSpec) -> ContainerMachine | None:
        name = container_name(spec.folder)
        if not Path(_RUNC_STATE, name).exists():
            return None
        queried = await anyio.run_process(_runc("state", name), check=False)
        state = json.loads(queried.stdout) if queried.returncode == 0 else {}
        if state.get("status") == "paused":
            await anyio.run_process(_runc("resume", name), check=False)
        if state.get("status") in ("running", "paused"):
            return ContainerMachine(self, spec, state["pid"])
        await self.destroy(spec)
        return None

    async def destroy(self, spec: BoxSpec) -> None:
        name = container_name(spec.folder)
        if Path(_RUNC_STATE, name).exists():
            await anyio.run_process(_runc("delete", "--force", name), check=False)


def _runc(*words: str) -> list[str]:
    return [find_program("runc"), "--root", _RUNC_STATE, *words]


async def _copy_disk(source: Path, target: Path) -> None:
    argv = [find_program("cp"), "--archive", "--reflink=auto", str(source / "disk"), str(target / "disk")]
    copied = await anyio.run_process(argv, check=False)
    if copied.returncode != 0:
        cause = last_error_in(copied.stderr)
        raise DriverError(f"the box's disk could not be copied: {cause}", "free some space on the daemon's host")


def container_name(folder: Path) -> str:
    """Returns the name of the container for the box in this folder.

    The name is unique on the host, even if another daemon runs on a copy of this one's state.
    """
    return hashlib.sha256(os.fsencode(folder)).hexdigest()[:20]


def _write_guest_package(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    for name, content in guest_files().items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o755)


def _console(spec: BoxSpec) -> str:
    with suppress(FileNotFoundError), open(spec.folder / "console", "rb") as console:
        console.seek(max(0, os.fstat(console.fileno()).st_size - _CONSOLE_SIZE))
        return console.read(_CONSOLE_SIZE).decode(errors="replace")
    return ""


def _ran_out_of_memory(name: str) -> bool:
    """Returns whether the kernel has killed a process in the container for lack of memory, on cgroup v2 or v1."""
    for counters in (f"hopd/{name}/memory.events", f"memory/hopd/{name}/memory.oom_control"):
        with suppress(OSError):
            return "oom_kill 0" not in Path("/sys/fs/cgroup", counters).read_text().splitlines()
    return False
