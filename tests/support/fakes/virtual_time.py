"""An event loop whose clock jumps to the next timer whenever nothing can run, so that waiting takes no time.

That is sound only if nothing happens outside the loop. So threads and subprocesses are replaced by inline calls.
"""

import asyncio
import os
import selectors
import shutil
import sqlite3
import subprocess
from pathlib import Path

import aiosqlite
import anyio
import sniffio

_EPOCH = 1_800_000_000


class _JumpingSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        if not (ready := super().select(0)):
            assert timeout is not None, "every task waits for something that cannot happen"
            self.now += timeout
        return ready


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._clock = _JumpingSelector()
        super().__init__(self._clock)
        self.skipped = 0
        """Seconds by which the time of day is ahead of the loop's timers, as after the host has slept."""
        self._readings = 0

    def time(self):
        return self._clock.now

    def time_of_day(self):
        """No two readings are equal, as with a real clock."""
        self._readings += 1
        return _EPOCH + self.skipped + self.time() + self._readings * 1e-6


class InlineConnection:
    """The part of aiosqlite that the store uses."""

    def __init__(self, path, effect, **options):
        self._connection, self._effect = sqlite3.connect(path, **options), effect
        self._connection.row_factory = sqlite3.Row

    @property
    def in_transaction(self):
        return self._connection.in_transaction

    async def execute_fetchall(self, sql, values):
        async with self._effect(sql):
            return self._connection.execute(sql.replace("synchronous = FULL", "synchronous = OFF"), values).fetchall()

    async def create_function(self, *arguments, **options):
        self._connection.create_function(*arguments, **options)

    async def rollback(self):
        self._connection.rollback()

    async def close(self):
        self._connection.close()


def run_everything_inline(monkeypatch, effect):
    """`effect(name)` is an async context manager, entered around each call that would have left the loop."""

    async def connect(path, **options):
        return InlineConnection(path, effect, **options)

    async def run_sync(function, *arguments):
        async with effect("thread"):
            return function(*arguments)

    async def run_process(argv, *, input=b"", **_):
        async with effect("process"):
            output = b""
            if "--files0-from=-" in argv:
                output = b"".join(b"%d\t%s\0" % (_size(path), path) for path in input.split(b"\0")[:-1])
            elif "--file-system" not in argv:
                assert "-rf" in argv, f"the fakes do not know {argv}"
                shutil.rmtree(argv[-1])
            return subprocess.CompletedProcess(argv, 0, output, b"")

    monkeypatch.setattr(sniffio.thread_local, "name", "asyncio")  # anyio.run would tell the loop's callbacks this.
    monkeypatch.setattr(aiosqlite, "connect", connect)
    monkeypatch.setattr(anyio.to_thread, "run_sync", run_sync)
    monkeypatch.setattr(anyio, "run_process", run_process)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr("hopd.system.files.with_dac_override", list)


def _size(folder):
    return sum(path.stat().st_size for path in Path(os.fsdecode(folder)).rglob("*") if path.is_file())
