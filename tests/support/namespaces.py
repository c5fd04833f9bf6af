"""Moves the calling thread between network namespaces. Python has these calls only from 3.12."""

import ctypes
import os

_CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)


def enter_new_network():
    assert _libc.unshare(_CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())


def enter_network(namespace):
    """`namespace` is an open file such as /proc/PID/ns/net."""
    assert _libc.setns(namespace.fileno(), _CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())
