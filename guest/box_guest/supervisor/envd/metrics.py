"""Samples a sandbox's use of CPU, memory and disk."""

import asyncio
import os
import time
from collections import deque

from box_guest.protocol.streams import Message
from box_guest.supervisor import system, tasks
from box_guest.supervisor.envd.calls import Call
from box_guest.supervisor.files import read_text

_INTERVAL, _KEPT = 5, 720
_SHORTEST_INTERVAL = 1


def _memory() -> tuple[int, int]:
    """What processes hold, and the cache. In a container, /proc/meminfo is the host's."""
    group = read_text("/sys/fs/cgroup/memory.stat") or read_text("/sys/fs/cgroup/memory/memory.stat")
    lines = (group or read_text("/proc/meminfo")).splitlines()
    found = {name.rstrip(":"): int(value) for name, value, *_ in map(str.split, lines)}
    if group:
        return found.get("anon", found.get("rss", 0)), found.get("file", found.get("cache", 0))
    return (found["MemTotal"] - found["MemAvailable"]) << 10, found["Cached"] << 10


class Metrics:
    def __init__(self) -> None:
        self._samples: deque[Message] = deque(maxlen=_KEPT)
        self._last: tuple[float, float] | None = None
        """When the CPU was last read, and its total then."""

    def start(self) -> None:
        if self._last is None:
            self._last = time.monotonic(), system.measure(set())["cpu"]
            tasks.start(self._sample_forever())

    async def _sample_forever(self) -> None:
        while True:
            await asyncio.sleep(_INTERVAL)
            self._sample()

    def _sample(self) -> None:
        (then, before), (used, cache), disk = self._last or (0, 0), _memory(), os.statvfs("/")
        self._last = now, total = time.monotonic(), system.measure(set())["cpu"]
        self._samples.append(
            {"at": time.time(), "cores": max(0, total - before) / (now - then), "memory": used, "cache": cache}
            | {"disk": (disk.f_blocks - disk.f_bfree) * disk.f_frsize, "disk_total": disk.f_blocks * disk.f_frsize}
        )

    async def read(self, _: Call) -> Message:
        self.start()
        if not self._samples or self._samples[-1]["at"] < time.time() - _SHORTEST_INTERVAL:
            self._sample()
        return {"samples": list(self._samples)}
