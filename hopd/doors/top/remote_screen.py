"""Runs a prompt_toolkit application on the terminal of an SSH client, in place of the daemon's own."""

import codecs
import io
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

import anyio
from prompt_toolkit.application import Application
from prompt_toolkit.data_structures import Size
from prompt_toolkit.input import DummyInput
from prompt_toolkit.input.vt100_parser import Vt100Parser
from prompt_toolkit.key_binding import KeyPress
from prompt_toolkit.output.vt100 import Vt100_Output

from hopd.core.concurrency import task_group
from hopd.doors.cli.terminal import Terminal

_MOST_ROWS = 200
_MOST_COLUMNS = 500
_TIME_TO_RESTORE = 2
_LONGEST_PASTE = 1024 * 1024


def _farewell() -> bytes:
    """Returns the codes that undo what a full-screen application does to a terminal."""
    codes = io.StringIO()
    output = Vt100_Output(codes, lambda: Size(1, 1), term="xterm")
    output.quit_alternate_screen()
    output.disable_bracketed_paste()
    output.enable_autowrap()
    output.reset_attributes()
    output.show_cursor()
    output.flush()
    return codes.getvalue().encode()


class _Keys(DummyInput):
    """The keys that the client has pressed, and the application has not read yet."""

    def __init__(self) -> None:
        self._pressed: list[KeyPress] = []
        self._parser = Vt100Parser(lambda key: self._pressed.append(key))
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._on_keys: Callable[[], None] | None = None
        self._bytes_since_a_key = 0

    def feed(self, data: bytes) -> None:
        self._parser.feed(self._decoder.decode(data))
        self._bytes_since_a_key = 0 if self._pressed else self._bytes_since_a_key + len(data)
        if self._bytes_since_a_key > _LONGEST_PASTE:  # The parser would hold a paste without an end for ever.
            self._parser.reset()
        if self._on_keys:
            self._on_keys()

    def read_keys(self) -> list[KeyPress]:
        keys, self._pressed = self._pressed, []
        return keys

    def flush_keys(self) -> list[KeyPress]:
        """Returns an Escape that no more of a sequence has followed."""
        self._parser.flush()
        return self.read_keys()

    @property
    def closed(self) -> bool:
        return False

    @contextmanager
    def attach(self, input_ready_callback: Callable[[], None]) -> Iterator[None]:
        self._on_keys = input_ready_callback
        try:
            yield
        finally:
            self._on_keys = None


class _Unsent(io.StringIO):
    """What the application has drawn, and the client has not been sent yet."""

    def __init__(self) -> None:
        super().__init__()
        self.has_more = anyio.Event()

    def flush(self) -> None:
        self.has_more.set()

    def take(self) -> bytes:
        drawn = self.getvalue()
        self.seek(0)
        self.truncate()
        self.has_more = anyio.Event()
        return drawn.encode(errors="replace")


class RemoteScreen:
    def __init__(self, terminal: Terminal) -> None:
        self._terminal = terminal
        self._unsent = _Unsent()
        self._sending = anyio.Lock()
        self.input = _Keys()
        self.output = Vt100_Output(self._unsent, self.size, term="xterm", enable_cpr=False, enable_bell=False)

    def size(self) -> Size:
        return Size(min(self._terminal.height or 24, _MOST_ROWS), min(self._terminal.width or 80, _MOST_COLUMNS))

    async def send(self) -> None:
        """Sends what has been drawn. Whatever causes drawing awaits this, so a client that stops reading stops it."""
        async with self._sending:
            await self._terminal.write(self._unsent.take())

    async def _send_forever(self) -> None:
        while True:
            await self._unsent.has_more.wait()
            await self.send()

    async def _read_keys(self, leave: Callable[[], None]) -> None:
        while data := await self._terminal.read_keys():
            self.input.feed(data)
            await self.send()
        leave()

    @asynccontextmanager
    async def showing(self, application: Application[None]) -> AsyncIterator[None]:
        """Runs the application beside the block, and cancels the block when the application exits.

        However either ends, the terminal is given back as it was found.
        """
        has_begun = anyio.Event()
        self._terminal.set_farewell(_farewell())

        async def run() -> None:
            # The application is told to exit and is never cancelled, since its last act is to restore the screen.
            with anyio.CancelScope(shield=True):
                try:
                    await application.run_async(has_begun.set, set_exception_handler=False, handle_sigint=False)
                finally:
                    has_begun.set()
            group.cancel_scope.cancel()

        def leave() -> None:
            if application.is_running and not application.is_done:
                application.exit()

        try:
            async with task_group() as group:
                group.start_soon(run)
                try:
                    with anyio.CancelScope(shield=True):
                        await has_begun.wait()
                    group.start_soon(self._send_forever)
                    group.start_soon(self._read_keys, leave)
                    yield
                finally:
                    leave()
        finally:
            with anyio.move_on_after(_TIME_TO_RESTORE, shield=True):
                await self.send()
