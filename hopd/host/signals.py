"""The signals that stop or reload the daemon. None is lost, not even one that comes in the middle of a reload."""

import asyncio
import os
import signal
from contextlib import suppress

RELOAD = signal.SIGUSR2
_HANDLED = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, RELOAD}
_HANDED_ON = "_HOPD_SIGNALS"
"""The environment variable that names a pipe, with a byte for each signal that the last daemon did not act on."""


class Signals:
    """Takes over the signals for the rest of the process's life. Make it in the main thread, in the event loop."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._received: list[int] = []
        self._has_news = asyncio.Event()
        for number in _HANDLED:
            signal.signal(number, self._note)
        if pipe := os.environ.pop(_HANDED_ON, None):
            with open(int(pipe), "rb", buffering=0) as earlier:
                self._received += [number for number in earlier.read(4096) or b"" if number in _HANDLED]
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _HANDLED)

    def _note(self, number: int, _frame: object) -> None:
        self._received.append(number)
        with suppress(RuntimeError):  # The event loop has closed, since the process is ending.
            self._loop.call_soon_threadsafe(self._has_news.set)

    async def next(self) -> signal.Signals:
        """Waits for a signal. If several have come, one that stops the daemon wins over a reload."""
        while not self._received:
            self._has_news.clear()
            await self._has_news.wait()
        received, self._received = self._received, []
        return signal.Signals(next((number for number in received if number != RELOAD), RELOAD))

    def hand_on(self) -> None:
        """Keeps signals for the program that this process is about to execute.

        That program needs seconds to load, and would be killed by one meanwhile. Blocking them lasts through the exec,
        but only for this thread. A signal that another thread takes before the exec is written to the pipe.
        """
        reading, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writing)
        signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED)
        os.write(writing, bytes(set(self._received)))
        os.set_inheritable(reading, True)
        os.environ[_HANDED_ON] = str(reading)
