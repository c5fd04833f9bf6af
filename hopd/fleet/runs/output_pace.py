"""Keeps the output of many runs from taking up the whole event loop, where logins and commands would wait for it."""

import anyio

_WRITES_PER_SECOND = 400
_BURST = 50
_LARGE = 4096


class OutputPace:
    """Limits the rate of small writes to transcripts, for all runs together.

    Recording output costs about as much for one line as for a hundred. What a run prints while it waits for its turn
    goes into the same write.
    """

    def __init__(self) -> None:
        self._free_at = 0.0

    async def wait_to_write(self, size: int) -> None:
        if 0 < size < _LARGE:
            now = anyio.current_time()
            self._free_at = max(self._free_at, now - _BURST / _WRITES_PER_SECOND) + 1 / _WRITES_PER_SECOND
            if self._free_at > now:
                await anyio.sleep_until(self._free_at)
