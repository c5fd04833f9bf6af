"""The box as a machine: readying it, measuring it, and turning it off."""

import asyncio
import os
import resource
import signal
import termios
from contextlib import suppress

from box_guest import interactive_agents
from box_guest.agents.manifests import AGENTS
from box_guest.programs import program_path
from box_guest.protocol import BOX_GUEST_FOLDER
from box_guest.protocol.requests import Refresh
from box_guest.protocol.streams import Message
from box_guest.supervisor.files import read_text, replace_text
from box_guest.supervisor.identity import GIT_IDENTITY
from box_guest.supervisor.image import account
from box_guest.supervisor.processes import run_as_root
from box_guest.supervisor.services import Services
from box_guest.supervisor.subreaper import descendants, process_table, send_signal

_OPEN_FILES = 65536


def prepare() -> None:
    """Readies the box at boot: raises the limit on open files, configures git and the agents, and compiles commands."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for limits in ((hard, hard), (_OPEN_FILES, _OPEN_FILES)):
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    # A full disk must not keep the box from starting, or nobody could clear it.
    with suppress(OSError):
        settings = read_text("/etc/gitconfig")
        if GIT_IDENTITY not in settings:
            replace_text("/etc/gitconfig", f"[include]\n\tpath = {GIT_IDENTITY}\n{settings}")
    with suppress(OSError):
        user = account()
        for changed_file in interactive_agents.set_up(user.pw_dir):
            os.chown(changed_file, user.pw_uid, user.pw_gid)
    compile_commands()


def compile_commands() -> None:
    """Points the commands at hopd's own Python, and caches their bytecode, since the box's user cannot write it."""
    from importlib.machinery import SourceFileLoader

    package = f"{BOX_GUEST_FOLDER}/box_guest"
    command = f"{package}/bin/box-guest"
    replace_text(command, read_text(command).replace("#!/usr/bin/python3", f"#!{program_path('python3')}"), 0o755)
    names = ["programs.py", "interactive_agents.py"]
    agents = [f"agents/{name.replace('-', '_')}" for name in AGENTS]
    for folder in ("commands", "protocol", "saving", "agents", *agents):
        names += [f"{folder}/{name}" for name in os.listdir(f"{package}/{folder}")]
    for name in names:
        if name.endswith(".py") and not name.endswith(("adapter.py", "shell.py")):  # Only the daemon runs those.
            SourceFileLoader(name, f"{package}/{name}").get_code(name)


async def refresh(request: Refresh) -> Message:
    """Updates box-guest's files in a box that was suspended across an upgrade. The supervisor is not restarted."""
    for name, content in request["files"].items():
        path = f"{BOX_GUEST_FOLDER}/{name}"
        os.makedirs(os.path.dirname(path), exist_ok=True)
        replace_text(path, content, 0o755)
    compile_commands()
    return {}


def measure(agents: set[int | None]) -> Message:
    """Returns the CPU seconds that the box has used, and the number of the user's processes.

    The time includes processes that have ended. It leaves out what the supervisor and the processes in `agents` have
    used themselves, but not what their children have used.
    """
    ticks = 0
    for pid, fields in process_table().items():
        # Fields 11 and 12 are the process's own user and system time. 13 and 14 are those of the children it reaped.
        times = fields[13:15] if pid == 1 or pid in agents else fields[11:15]
        ticks += sum(map(int, times))
    return {"cpu": ticks / os.sysconf("SC_CLK_TCK"), "processes": len(_users_processes())}


async def quiesce(services: Services) -> Message:
    """Ends the user's processes and writes out the disk, after which the machine may be killed."""
    await services.stop_all()
    for number in (signal.SIGTERM, signal.SIGKILL):
        send_signal(_users_processes(), number)
        for _round in range(20):
            if not _users_processes():
                break
            await asyncio.sleep(0.1)
    await sync_disk()
    return {}


def _users_processes() -> list[int]:
    """Returns the pid of every process outside the supervisor's Unix session.

    That leaves out sshfs, which must stay to deliver the last writes of the others.
    """
    pids = []
    for pid in descendants(1):
        with suppress(OSError):
            if os.getsid(pid) != os.getsid(0):
                pids.append(pid)
    return pids


async def sync_disk() -> None:
    """Syncs only the root file system. In a container, a plain sync would wait for all of the host's disks."""
    await run_as_root(["sync", "--file-system", "/"])


async def power_off(services: Services) -> None:
    await quiesce(services)
    print("reboot: Power down", flush=True)
    with suppress(termios.error):
        termios.tcdrain(1)
    os._exit(0)
