"""Starts the user's processes, and reaps them and every orphan."""

import asyncio
import ctypes
import os
import pwd
import signal
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from box_guest.protocol.streams import Message
from box_guest.supervisor.image import account, environment

_SETGROUPS, _SETRESUID, _SETRESGID = 116, 117, 119  # These are the system calls' numbers on x86-64.
_MAY_BECOME_ROOT = 1000
"""The group that may run the tools' stand-in for sudo."""
_libc = ctypes.CDLL(None, use_errno=True)
_waiting: dict[int, asyncio.Future[int]] = {}


def reap_children() -> None:
    """Starts to reap children as they exit. After this call, no other code may wait for a child."""

    def reap() -> None:
        with suppress(ChildProcessError):
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG)
                if not pid:
                    break
                future = _waiting.pop(pid, None)
                if future and not future.done():
                    future.set_result(os.waitstatus_to_exitcode(status))

    asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, reap)


def exit_of(pid: int) -> asyncio.Future[int]:
    """Returns a future of a child's exit code, which is negative for a signal.

    Call this before the event loop next runs, or the child may already have been reaped.
    """
    future: asyncio.Future[int] = asyncio.get_running_loop().create_future()
    _waiting[pid] = future
    return future


def _set_ids(call: int, *arguments: object) -> None:
    if _libc.syscall(call, *arguments) != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


@contextmanager
def _acting_as(user: pwd.struct_passwd) -> Iterator[None]:
    """Switches to the user's ids. Popen's `user` would force a full fork, which is most of a short command's cost.

    The bare system calls change only this thread. The saved ids stay root's, for coming back, until a child's exec.
    """
    groups = list({*os.getgrouplist(user.pw_name, user.pw_gid), _MAY_BECOME_ROOT})
    try:
        _set_ids(_SETGROUPS, len(groups), (ctypes.c_uint * len(groups))(*groups))
        _set_ids(_SETRESGID, user.pw_gid, user.pw_gid, 0)
        _set_ids(_SETRESUID, user.pw_uid, user.pw_uid, 0)
        yield
    finally:
        _set_ids(_SETRESUID, 0, 0, 0)
        _set_ids(_SETRESGID, 0, 0, 0)


def spawn(
    argv: list[str],
    env: dict[str, str],
    streams: tuple[int, int, int],
    *,
    program: str | None = None,
    cwd: str | None = None,
    cwd_is_optional: bool = False,
    before: Callable[[], object] | None = None,
    user: pwd.struct_passwd | None = None,
) -> int:
    """Starts a process, by default as the box's user, in a Unix session of its own. Returns its pid.

    The process starts in the user's home if there is no `cwd`, or if `cwd` is optional and the user cannot enter it.
    `before` runs in the child, just before the program starts.
    """
    user = user or account()
    identity = {"HOME": user.pw_dir, "USER": user.pw_name, "LOGNAME": user.pw_name, "SHELL": user.pw_shell}
    for descriptor in streams:  # The user must own the streams, or the process could not open /dev/stdout.
        os.fchown(descriptor, user.pw_uid, -1)
    with _acting_as(user):
        if not cwd or (cwd_is_optional and not os.access(cwd, os.X_OK)):
            cwd = user.pw_dir if os.access(user.pw_dir, os.X_OK) else "/"
        process = subprocess.Popen(
            argv,
            executable=program,
            stdin=streams[0],
            stdout=streams[1],
            stderr=streams[2],
            cwd=cwd,
            env=environment(user.pw_dir) | env | identity,
            start_new_session=True,
            umask=0o022,
            preexec_fn=before,
        )
    process.returncode = 0  # This keeps the subprocess module from ever waiting for the child.
    return process.pid


def run_as_root(argv: list[str], stdin: int = subprocess.DEVNULL, stdout: int | None = None) -> asyncio.Future[int]:
    """Starts a program as root, and returns a future of its exit code."""
    process = subprocess.Popen(argv, stdin=stdin, stdout=stdout, env={"PATH": os.environ["PATH"]}, cwd="/")
    process.returncode = 0
    return exit_of(process.pid)


def signal_group(leader: int, exited: asyncio.Future[int], number: int) -> None:
    """Sends a signal to the process group of `leader`, if the group still exists.

    A group may outlive its leader. But if the leader has exited and its pid exists again, the group is gone.
    """
    pid_was_reused = exited.done() and os.path.exists(f"/proc/{leader}")
    if not pid_was_reused:
        with suppress(ProcessLookupError):
            os.killpg(leader, number)


def describe_exit(code: int) -> Message:
    """Returns the message that tells the daemon a process's exit status, or the name of the signal that killed it."""
    if code >= 0:
        return {"exit": code}
    try:
        return {"signal": signal.Signals(-code).name.removeprefix("SIG")}
    except ValueError:
        return {"exit": 128 - code}
