"""Tells which of a repository's files a set-up has opened.

A set-up that opens source code may have compiled or copied it. What it made is then out of date for a commit that
changes that source, and a check that used it would judge old code.

The kernel queues the news on an inotify descriptor, which the set-up's shell inherits and hands on to the command that
runs after it. So no process has to watch. Access times would be simpler, but `cp` does not move them on an overlay.
"""

import ctypes
import fcntl
import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from typing import TypedDict

from box_guest.saving.set_up_inputs import Tree

_IN_OPEN = 0x20
_IN_Q_OVERFLOW = 0x4000
_EVENT = struct.Struct("iIII")
_ABOVE_WHAT_SCRIPTS_USE = 700
_MOST_LISTED = 1000

Sources = list[str] | None
"""The paths that a set-up opened. None stands for all of them, and is the answer whenever the watch has failed."""


class Watch(TypedDict):
    descriptor: int
    folders: dict[str, str]
    """Each watched folder's path in the repository, by the number that its events carry."""


def start_watching(root: str, tree: Tree) -> Watch | None:
    """Has the kernel note each file that is opened in the tree's folders. Returns None if it will not."""
    libc = ctypes.CDLL(None)
    queue = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
    if queue < 0:
        return None
    folders = {}
    for folder in {os.path.dirname(path) for path in tree}:
        number = libc.inotify_add_watch(queue, os.fsencode(f"{root}/{folder}"), _IN_OPEN)
        if number >= 0:
            folders[str(number)] = folder
        elif os.path.isdir(f"{root}/{folder}"):
            return None
    return Watch(descriptor=fcntl.fcntl(queue, fcntl.F_DUPFD, _ABOVE_WHAT_SCRIPTS_USE), folders=folders)


def opened_files(watch: Watch | None, tree: Tree) -> Sources:
    """Returns the tree's files that have been opened since the watch began."""
    if watch is None:
        return None
    paths = set()
    try:
        for number, mask, name in _events(watch["descriptor"]):
            if mask & _IN_Q_OVERFLOW:
                return None
            paths.add(os.path.join(watch["folders"][str(number)], name))
    except OSError:  # The script has closed the descriptor.
        return None
    paths &= tree.keys()
    return sorted(paths) if len(paths) <= _MOST_LISTED else None


def _events(descriptor: int) -> Iterator[tuple[int, int, str]]:
    """Yields the watch's number, the mask and the file's name of each event that is queued."""
    with suppress(BlockingIOError):
        while events := os.read(descriptor, 1 << 20):
            start = 0
            while start < len(events):
                number, mask, _, length = _EVENT.unpack_from(events, start)
                start += _EVENT.size + length
                yield number, mask, os.fsdecode(events[start - length : start].rstrip(b"\0"))


def hash_of(sources: Sources, tree: Tree) -> str:
    """Returns a hash of those files, and of the names of the files beside them, which a compiler may pick up too.

    The names at the top of the repository are left out, since nearly every set-up opens some file there.
    """
    paths = sorted(tree) if sources is None else sources
    folders = {os.path.dirname(path) for path in paths} - {""}
    beside = sorted(path for path in tree if os.path.dirname(path) in folders)
    return sha256(repr(([(path, tree.get(path)) for path in paths], beside)).encode()).hexdigest()
