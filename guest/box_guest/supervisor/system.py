"""The box as a machine: readying it, naming it, and turning it off."""

import asyncio
import os
import resource
import signal
import socket
import termios
import time
from contextlib import suppress

from box_guest import HOME_FOLDER
from box_guest.streams import Message, Stream
from box_guest.supervisor.files import read_text, replace_text
from box_guest.supervisor.keeper import descendants, send_signal
from box_guest.supervisor.processes import run_as_root
from box_guest.supervisor.trust import install_authorities

_COMMANDS = {"box-guest": "bin", "git-receive-pack": "bin", "poweroff": "sbin"}
_GIT_IDENTITY = f"{HOME_FOLDER}/gitconfig"
_HOSTS_MARK = "# set by hopd"
_OPEN_FILES = 65536


def prepare() -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    for limits in ((hard, hard), (_OPEN_FILES, _OPEN_FILES)):
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    # A full disk must not keep the box from starting, or nobody could clear it.
    for name, folder in _COMMANDS.items():
        with suppress(OSError):
            os.symlink(f"{HOME_FOLDER}/box_guest/bin/{name}", f"/usr/local/{folder}/{name}")
    with suppress(OSError):
        if _GIT_IDENTITY not in (settings := read_text("/etc/gitconfig")):
            replace_text("/etc/gitconfig", f"[include]\n\tpath = {_GIT_IDENTITY}\n{settings}")
    compile_commands()


def compile_commands() -> None:
    """The box's user cannot write here, so without this every call would compile them again."""
    from importlib.machinery import SourceFileLoader

    package = f"{HOME_FOLDER}/box_guest"
    names = ["text.py", "durations.py", *(f"commands/{name}" for name in os.listdir(f"{package}/commands"))]
    for name in names:
        if name.endswith(".py"):
            SourceFileLoader(name, f"{package}/{name}").get_code(name)


async def introduce(_: Stream, request: Message) -> Message:
    """The daemon's first request on every link."""
    if abs(time.time() - request["time"]) > 1:
        with suppress(PermissionError):  # A container has the host's clock.
            time.clock_settime(time.CLOCK_REALTIME, request["time"])
    name, owner = request["hostname"], request["owner"]
    if socket.gethostname() != name:
        socket.sethostname(name)
    identity = f"[user]\nname = {owner}\nemail = {owner}@{name}.hopd.invalid\n[init]\ndefaultBranch = main\n"
    with suppress(OSError):
        replace_text(_GIT_IDENTITY, identity)
        install_authorities(request["authorities"])
        if read_text("/etc/machine-id").strip() != request["machine_id"]:
            hosts = [line for line in read_text("/etc/hosts").splitlines() if not line.endswith(_HOSTS_MARK)]
            replace_text("/etc/hosts", "\n".join([*hosts, f"127.0.1.1 {name} {_HOSTS_MARK}", ""]))
            replace_text("/etc/hostname", f"{name}\n")
            replace_text("/etc/machine-id", f"{request['machine_id']}\n")
    return {}


async def quiesce(*_: object) -> Message:
    """Ends the user's processes and writes out the disk, after which the machine may be killed."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        send_signal(_users_processes(), number)
        for _round in range(20):
            if not _users_processes():
                break
            await asyncio.sleep(0.1)
    await sync_disk()
    return {}


def _users_processes() -> list[int]:
    """All but sshfs, which is in the supervisor's session and has their last writes to deliver."""
    found = []
    for pid in descendants(1):
        with suppress(OSError):
            if os.getsid(pid) != os.getsid(0):
                found.append(pid)
    return found


async def sync_disk() -> None:
    """Only the box's own: in a container, a plain sync would wait for all of the host's disks."""
    await run_as_root(["sync", "--file-system", "/"])


async def power_off() -> None:
    await quiesce()
    print("reboot: Power down", flush=True)
    with suppress(termios.error):
        termios.tcdrain(1)
    os._exit(0)
