"""Lets one process at a time write to the database, or checkpoint it.

SQLite's own lock covers a write, but not the checkpoint that may follow its commit. Up to 3.51.2, a commit by one
connection during another's checkpoint can corrupt the database: see "The WAL-Reset Bug" in SQLite's page about WAL.
The daemon and the `hopd` command both write, and most hosts have such a version. So each holds this lock around both.
"""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import anyio

from hopd.core.errors import UnavailableError

_PATIENCE = 30
_PAUSE = 0.002


class WriteTurn:
    """A lock on the database's folder, which takes no room on a full disk, and ends with its process."""

    def __init__(self, database: Path) -> None:
        self._database = database
        self._folder = os.open(database.parent, os.O_RDONLY | os.O_DIRECTORY)
        self._is_held = False

    def _try_to_take(self) -> bool:
        try:
            fcntl.flock(self._folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    async def take(self) -> None:
        """Does nothing if this connection has the turn already."""
        deadline = time.monotonic() + _PATIENCE
        while not (self._is_held or self._try_to_take()):
            if time.monotonic() > deadline:
                raise UnavailableError(f"another hopd has been writing {self._database} for {_PATIENCE} s", "try again")
            await anyio.sleep(_PAUSE)
        self._is_held = True

    def give_up(self) -> None:
        if self._is_held:
            self._is_held = False
            fcntl.flock(self._folder, fcntl.LOCK_UN)

    def close(self) -> None:
        os.close(self._folder)


@contextmanager
def as_the_only_writer(database: Path) -> Iterator[None]:
    """Holds the turn throughout the block, for code that has no event loop."""
    folder = os.open(database.parent, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield
    finally:
        os.close(folder)
