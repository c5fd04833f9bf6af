"""System calls that `os` lacks in a Python that was built against an old C library, as those that uv installs are."""

import ctypes
import fcntl
import os
from typing import BinaryIO

_LIBC = ctypes.CDLL(None, use_errno=True)
# These two have the same numbers on every architecture that hopd could run on. glibc names them only from 2.36.
_PIDFD_SEND_SIGNAL = 424
_PIDFD_OPEN = 434

_MFD_CLOEXEC = 1
_MFD_ALLOW_SEALING = 2
_F_ADD_SEALS = 1033
_EVERY_SEAL = 0b1111

_PR_CAP_AMBIENT = 47
_AMBIENT_RAISE = 2
_AMBIENT_CLEAR_ALL = 4
_CAP_NET_BIND_SERVICE = 10


def pidfd_open(pid: int) -> int:
    return _checked(_LIBC.syscall(*map(ctypes.c_long, (_PIDFD_OPEN, pid, 0))))


def pidfd_send_signal(descriptor: int, signal: int) -> None:
    _checked(_LIBC.syscall(*map(ctypes.c_long, (_PIDFD_SEND_SIGNAL, descriptor, signal, 0, 0))))


def file_in_memory(content: bytes) -> BinaryIO:
    """Returns a memfd with this content, positioned at its start.

    Use it to pass a secret to code that reads only files.
    """
    descriptor = _checked(_LIBC.memfd_create(b"hopd", _MFD_CLOEXEC))
    file = open(descriptor, "w+b")  # noqa: SIM115
    file.write(content)
    file.seek(0)
    return file


def sealable_memfd(name: str) -> int:
    return _checked(_LIBC.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING))


def seal(memfd: int) -> None:
    """Seals the memfd, so that nobody can change its content or its size, however they open it."""
    fcntl.fcntl(memfd, _F_ADD_SEALS, _EVERY_SEAL)


def _checked(result: int) -> int:
    """Returns a C function's result, or raises OSError from errno if the result is negative."""
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def keep_capabilities_from_children() -> None:
    """Leaves this process the capabilities that systemd gave it, and gives its children none.

    bubblewrap refuses to run with any. Call this before the first thread is started, since each has its own set.
    """
    _LIBC.prctl(*map(ctypes.c_ulong, (_PR_CAP_AMBIENT, _AMBIENT_CLEAR_ALL, 0, 0, 0)))


def pass_on_the_use_of_low_ports() -> None:
    """Lets the program that this process is about to execute listen on a low port, if systemd let this one."""
    _LIBC.prctl(*map(ctypes.c_ulong, (_PR_CAP_AMBIENT, _AMBIENT_RAISE, _CAP_NET_BIND_SERVICE, 0, 0)))
