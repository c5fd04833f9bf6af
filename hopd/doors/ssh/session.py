"""One SSH session: the channel of a command, a shell or a subsystem."""

import asyncio
from collections.abc import Callable, Mapping

import asyncssh

from box_guest.protocol.requests import Terminal
from box_guest.protocol.streams import Message
from hopd.doors.ssh.pipe import Pipe


class Session(Pipe, asyncssh.SSHServerSession[bytes]):
    channel: asyncssh.SSHServerChannel[bytes]
    farewell = b""
    """What restores the client's terminal, while a command has the whole screen."""

    def __init__(self, connection_writable: asyncio.Event, on_start: Callable[["Session"], None]) -> None:
        super().__init__(connection_writable)
        self.terminal: Terminal | None = None
        """The type, size and modes of the pty that the client asked for, if it asked for one."""
        self.wants_agent = False
        """Whether the client asked to forward its SSH agent."""
        self.output_closed = asyncio.Event()
        """Set once the client says that it reads no more output."""
        self._on_start = on_start
        self._on_note: Callable[[Message], None] | None = None
        self._early_notes: dict[str, Message] = {}

    def pty_requested(
        self, term_type: str, term_size: tuple[int, int, int, int], term_modes: Mapping[int, int]
    ) -> bool:
        self.terminal = {"type": term_type, "size": term_size, "modes": list(term_modes.items())}
        return True

    def shell_requested(self) -> bool:
        return True

    def exec_requested(self, command: str) -> bool:
        return True

    def subsystem_requested(self, subsystem: str) -> bool:
        return subsystem == "sftp"

    def stop_reading_output(self) -> None:
        self.output_closed.set()
        self.note({"unread": True})

    def session_started(self) -> None:
        self._on_start(self)

    def terminal_size_changed(self, width: int, height: int, pixwidth: int, pixheight: int) -> None:
        if self.terminal:
            self.terminal["size"] = (width, height, pixwidth, pixheight)
            self.note({"size": self.terminal["size"]})

    def signal_received(self, signal: str) -> None:
        self.note({"signal": signal[:32]})

    def note(self, note: Message) -> None:
        """Passes a resize, a signal or the like to the command. Until there is one, the latest of each kind is kept."""
        if self._on_note:
            self._on_note(note)
        else:
            kind = next(iter(note))
            self._early_notes[kind] = note

    def pass_notes_to(self, receiver: Callable[[Message], None]) -> None:
        """Sends resizes and signals to `receiver`, first the latest of each from while the box was starting."""
        self._on_note = receiver
        for note in self._early_notes.values():
            receiver(note)

    def _encode(self, text: str) -> bytes:
        # The client's terminal is raw, and hopd's own text passes through no pty that would add carriage returns.
        if self.terminal:
            text = text.replace("\n", "\r\n")
        return text.encode(errors="replace")

    async def print(self, text: str) -> None:
        await self.write(self._encode(text))

    def complain(self, text: str) -> None:
        """Writes to the client's stderr, without waiting."""
        self.put(self._encode(text), errors=True)

    async def finish(self, ending: int | str) -> None:
        """Ends the SSH session with an exit status, or with a signal's name.

        No EOF is sent first, because a ControlMaster would then miss the status.
        """
        await self.flush()
        if isinstance(ending, int):
            self.channel.exit(ending)
        else:
            self.channel.exit_with_signal(ending)
