"""The box as a machine: readying it, naming it, and turning it off."""

import asyncio
import os
import resource
import signal
import socket
import time
from contextlib import suppress

from box_guest import HOME_FOLDER
from box_guest.streams import Message, Stream

_COMMAND = "/usr/local/bin/box-guest"
_HOSTS_MARK = "# set by hopd"
_OPEN_FILES = 65536


def prepare() -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    for limits in ((hard, hard), (_OPEN_FILES, _OPEN_FILES)):
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    # A full disk must not keep the box from starting, or nobody could clear it.
    with suppress(OSError):
        if not os.path.islink(_COMMAND):
            os.symlink(f"{HOME_FOLDER}/bin/box-guest", _COMMAND)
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
    name = request["hostname"]
    if socket.gethostname() != name:
        socket.sethostname(name)
        with suppress(OSError):
            _write("/etc/hostname", f"{name}\n")
            _write("/etc/machine-id", f"{request['machine_id']}\n")
            _name_in_hosts(name)
    return {}


def _name_in_hosts(name: str) -> None:
    lines = ["127.0.0.1 localhost", "::1 localhost ip6-localhost ip6-loopback"]
    with suppress(FileNotFoundError), open("/etc/hosts", errors="replace") as hosts:
        lines = [line for line in hosts.read().splitlines() if not line.endswith(_HOSTS_MARK)]
    _write("/etc/hosts", "\n".join([*lines, f"127.0.1.1 {name} {_HOSTS_MARK}", ""]))


def _write(path: str, text: str) -> None:
    with open(f"{path}.new", "w") as file:
        file.write(text)
    os.replace(f"{path}.new", path)


async def quiesce(_: Stream, request: Message) -> Message:
    """Ends every process and writes out the disk, after which the machine may be killed."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError):
            os.kill(-1, number)
        for _round in range(20):
            if not _has_children():
                break
            await asyncio.sleep(0.1)
    os.sync()
    return {}


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True
