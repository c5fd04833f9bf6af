"""Samples the use of CPU, memory and disk for E2B's metrics call. A sandbox is a box made through E2B's API."""

import asyncio
import os
import time
from collections import deque

from box_guest.protocol.streams import Message
from box_guest.supervisor import system, tasks
from box_guest.supervisor.envd.calls import Call
from box_guest.supervisor.files import read_text

_INTERVAL = 5
"""The seconds between two regular samples."""
_SAMPLES_KEPT = 720
"""This many regular samples cover an hour."""
_FRESH_FOR = 1
"""The seconds after a sample during which `read` takes no new one."""


def _memory() -> tuple[int, int]:
    """Returns the bytes of memory that processes hold, and the bytes in the page cache.

    The cgroup's figures are used if there are any, because in a container /proc/meminfo describes the host.
    """
    cgroup_stat = read_text("/sys/fs/cgroup/memory.stat") or read_text("/sys/fs/cgroup/memory/memory.stat")
    figures = {}
    for line in (cgroup_stat or read_text("/proc/meminfo")).splitlines():
        name, value, *_ = line.split()
        figures[name.rstrip(":")] = int(value)
    if cgroup_stat:
        # cgroup v2 calls these `anon` and `file`, and v1 calls them `rss` and `cache`.
        used = figures.get("anon", figures.get("rss", 0))
        cache = figures.get("file", figures.get("cache", 0))
        return used, cache
    used_kib = figures["MemTotal"] - figures["MemAvailable"]
    return used_kib * 1024, figures["Cached"] * 1024


class Metrics:
    def __init__(self) -> None:
        self._samples: deque[Message] = deque(maxlen=_SAMPLES_KEPT)
        self._last: tuple[float, float] | None = None
        """The time of the last reading of the CPU, and the total CPU seconds at that time."""

    def start(self) -> None:
        """Starts the regular sampling, unless it has already started."""
        if self._last is None:
            self._last = time.monotonic(), system.measure(agents=set())["cpu"]
            tasks.start(self._sample_forever())

    async def _sample_forever(self) -> None:
        while True:
            await asyncio.sleep(_INTERVAL)
            self._sample()

    def _sample(self) -> None:
        """Adds a sample. Its sizes are in bytes, and `cores` is the mean number in use since the last reading."""
        last_time, last_cpu = self._last or (0, 0)  # `start` has always set it by now.
        used, cache = _memory()
        disk = os.statvfs("/")
        now = time.monotonic()
        cpu = system.measure(agents=set())["cpu"]
        self._last = (now, cpu)
        self._samples.append(
            {
                "at": time.time(),
                "cores": max(0, cpu - last_cpu) / (now - last_time),
                "memory": used,
                "cache": cache,
                "disk": (disk.f_blocks - disk.f_bfree) * disk.f_frsize,
                "disk_total": disk.f_blocks * disk.f_frsize,
            }
        )

    async def read(self, _: Call) -> Message:
        """Returns the samples, oldest first. It first takes a new one, unless the latest is still fresh."""
        self.start()  # A box that has booted again since it was set up as a sandbox is not sampling yet.
        if not self._samples or self._samples[-1]["at"] < time.time() - _FRESH_FOR:
            self._sample()
        return {"samples": list(self._samples)}
