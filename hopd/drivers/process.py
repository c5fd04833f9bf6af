"""A process that is not the daemon's child, held by a pidfd so that a reused id can never be hit."""

import asyncio
import os
import signal
from contextlib import suppress

from hopd.system.linux import pidfd_open, pidfd_send_signal


class Process:
    def __init__(self, pid: int) -> None:
        self.ended = asyncio.Event()
        self._descriptor: int | None = None
        try:
            self._descriptor = pidfd_open(pid)
        except ProcessLookupError:
            self.ended.set()
        else:
            asyncio.get_running_loop().add_reader(self._descriptor, self._on_end)

    def _on_end(self) -> None:
        self.release()
        self.ended.set()

    async def kill(self) -> None:
        """Kills the process and waits until it is gone. Does nothing if it has ended or has been released."""
        if self._descriptor is not None:
            with suppress(ProcessLookupError):
                pidfd_send_signal(self._descriptor, signal.SIGKILL)
            await self.ended.wait()

    def release(self) -> None:
        """Stops watching the process, and leaves it running if it is."""
        if self._descriptor is not None:
            asyncio.get_running_loop().remove_reader(self._descriptor)
            os.close(self._descriptor)
            self._descriptor = None
