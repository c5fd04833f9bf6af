"""An SSH session as the control commands see it."""

import anyio

from hopd.doors.ssh.session import Session

_INTERRUPT = 3  # Ctrl-C
_END = 4  # Ctrl-D
_ERASE = (8, 127)  # Backspace and Delete
_ERASE_LINE = 21  # Ctrl-U
_PROMPT_DELAY = 2
_WRITE_SIZE = 256 * 1024
_PASTE_GAP = 0.2
_KEYS_AT_ONCE = 1024
_ENOUGH_TYPING = 1024 * 1024


class SessionTerminal:
    """The input and output of a control command.

    With a pty the client's terminal is raw, so Ctrl-C and Enter arrive as bytes and are understood here.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._typed = bytearray()
        self._typing = anyio.Event()
        self._has_ended = False
        self.print = session.print
        self.complain = session.complain

    @property
    def width(self) -> int | None:
        terminal = self._session.terminal
        if not terminal:
            return None
        return terminal["size"][0] or None

    @property
    def height(self) -> int | None:
        terminal = self._session.terminal
        return terminal["size"][1] if terminal else None

    def set_farewell(self, data: bytes) -> None:
        self._session.farewell = data

    async def read_keys(self) -> bytes:
        while not self._typed and not self._has_ended:
            await self._more_typing()
        keys = bytes(self._typed[:_KEYS_AT_ONCE])
        del self._typed[:_KEYS_AT_ONCE]
        return keys

    async def read(self) -> bytes:
        return await self._session.read()

    async def write(self, data: bytes) -> None:
        for start in range(0, len(data), _WRITE_SIZE):
            await self._session.write(data[start : start + _WRITE_SIZE])

    async def interrupted(self) -> None:
        """Returns when the user presses Ctrl-C, so never without a pty. Other keys are kept for `read_input`."""
        while self._session.terminal:
            data = await self._session.read()
            if not data:
                break
            if _INTERRUPT in data:
                return
            self._typed += data[: _ENOUGH_TYPING - len(self._typed)]
            self._typing.set()
        self._typed.append(_END)
        self._has_ended = True
        self._typing.set()
        await anyio.sleep_forever()

    async def read_input(self, what: str, limit: int) -> bytes:
        """Returns what the user types, or else stdin to its end or until it is over `limit`. Prompts name `what`."""
        if self._session.terminal:
            return await self._read_typed(what)
        data = b""
        with anyio.move_on_after(_PROMPT_DELAY) as waiting:
            data = await self._session.read()
        if waiting.cancelled_caught:
            self.complain(f"hopd: reading {what} from stdin; end it with Ctrl-D\n")
        while len(data) <= limit:
            more = await self._session.read()
            if not more:
                break
            data += more
        return data

    async def _read_typed(self, what: str) -> bytes:
        self.complain(f"Type or paste {what} (it is not shown), then Enter: ")
        while {_END, *b"\r\n"}.isdisjoint(self._typed):
            await self._more_typing()
        # A paste of several lines goes on after its first newline.
        size = -1
        while size != len(self._typed):
            size = len(self._typed)
            with anyio.move_on_after(_PASTE_GAP):
                await self._more_typing()
        self.complain("\n")
        keys, _, _ = self._typed.partition(bytes([_END]))
        text = bytearray()
        for byte in keys.replace(b"\r\n", b"\n").replace(b"\r", b"\n"):
            if byte in _ERASE:
                # The last character may be several bytes long.
                text[:] = text.decode(errors="surrogateescape")[:-1].encode(errors="surrogateescape")
            elif byte == _ERASE_LINE:
                text.clear()
            else:
                text.append(byte)
        return bytes(text)

    async def _more_typing(self) -> None:
        self._typing = anyio.Event()
        await self._typing.wait()
