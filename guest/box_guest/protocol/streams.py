"""Many streams over one conversation of the link, each with its own flow control. Both ends use it.

A stream starts with a JSON request from whoever opened it, and either end closes it with a JSON result. A sender
may be at most WINDOW ahead of its reader, so a stalled stream costs bounded memory and delays no other.
"""

import asyncio
import json
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, Generic, Protocol, TypeVar, cast

from box_guest.protocol.wire import MAX_PAYLOAD, Frame, Kind, encode_frame

WINDOW = 512 * 1024
MAX_MESSAGE = 8 * 1024 * 1024
MAX_INCOMING_STREAMS = 512
# Every frame uses this much of the window on top of its payload, so that a flood of tiny frames is bounded too.
_FRAME_COST = 128

Message = dict[str, Any]
Request = TypeVar("Request", bound=Mapping[str, object])


class ProtocolError(Exception):
    """The other end broke the rules."""


class StreamClosedError(ConnectionError):
    pass


class LinkLostError(StreamClosedError):
    pass


class Transport(Protocol):
    writable: asyncio.Event
    """An event that is clear while the transport's write buffer is full."""

    def write(self, data: bytes) -> None: ...


def encode_message(message: Mapping[str, object]) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode()


def decode_message(data: bytes) -> Message:
    try:
        message = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ProtocolError("a message is not JSON") from error
    if not isinstance(message, dict):
        raise ProtocolError("a message is not an object")
    return message


class Stream:
    """A two-way stream of bytes on the link.

    Only one asyncio task may read at a time. Data that arrived before a close or a lost link can still be read.
    """

    def __init__(self, link: "Link[Any]", number: int) -> None:
        self._link = link
        self._number = number
        self._inbox: deque[tuple[Kind, bytes]] = deque()
        self._credit = WINDOW
        self._receive_window = WINDOW
        self._credit_to_return = 0
        self._eof = False
        self._lost = False
        self._result: Message = {}
        self._readable = asyncio.Event()
        self._writable = asyncio.Event()
        self.closed = asyncio.Event()
        self.on_note: Callable[[Message], None] | None = None
        self.on_data: Callable[[], None] | None = None
        """A callback that runs as soon as data arrives, and should call `read_now`.

        It is for a reader that cannot spare the turn of the event loop that it takes to wake an asyncio task.
        """

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def has_data(self) -> bool:
        return bool(self._inbox)

    async def read_any(self, limit: int = MAX_PAYLOAD) -> tuple[Kind, bytes]:
        """Returns the kind and bytes of the next DATA or ERRORS frame. The bytes are empty at the end of the stream."""
        while not self._inbox:
            if self._lost:
                raise LinkLostError
            if self._eof or self.closed.is_set():
                return Kind.DATA, b""
            self._readable.clear()
            await self._readable.wait()
        return self.read_now(limit)

    def read_now(self, limit: int = MAX_PAYLOAD) -> tuple[Kind, bytes]:
        """Returns the kind and bytes of the next frame without waiting. Call this only if `has_data` is true."""
        kind, data = self._inbox.popleft()
        if len(data) > limit:
            self._inbox.appendleft((kind, data[limit:]))
            data = data[:limit]
        else:
            self._credit_to_return += _FRAME_COST
        self._credit_to_return += len(data)
        if self._credit_to_return >= WINDOW // 2:
            self._send(Kind.CREDIT, self._credit_to_return.to_bytes(4))
            self._receive_window += self._credit_to_return
            self._credit_to_return = 0
        return kind, data

    async def read(self, limit: int = MAX_PAYLOAD) -> bytes:
        return (await self.read_any(limit))[1]

    async def write(self, data: bytes, kind: Kind = Kind.DATA) -> None:
        whole = memoryview(data)
        for start in range(0, len(data), MAX_PAYLOAD):
            # A memoryview avoids a copy, and works here: the piece is only passed to len and join.
            piece = cast(bytes, whole[start : start + MAX_PAYLOAD])
            await self._link.transport.writable.wait()
            while self._credit < len(piece) + _FRAME_COST and not self.closed.is_set():
                self._writable.clear()
                await self._writable.wait()
            if self.closed.is_set():
                raise LinkLostError if self._lost else StreamClosedError
            self._credit -= len(piece) + _FRAME_COST
            self._send(kind, piece)

    def has_room(self, size: int) -> bool:
        """Returns whether `size` bytes can be sent in one frame without waiting."""
        fits = size <= MAX_PAYLOAD and size + _FRAME_COST <= self._credit
        return fits and self._link.transport.writable.is_set() and not self.closed.is_set()

    def write_now(self, data: bytes) -> None:
        """Sends one frame without waiting. Call this only if `has_room` is true and no `write` is under way."""
        self._credit -= len(data) + _FRAME_COST
        self._send(Kind.DATA, data)

    def write_eof(self) -> None:
        self._send(Kind.EOF)

    async def send(self, message: Mapping[str, object]) -> None:
        data = encode_message(message)
        await self.write(len(data).to_bytes(4) + data)

    async def receive(self, limit: int = MAX_MESSAGE) -> Message | None:
        """Returns the next message, or None if the stream has ended."""
        data = await self.receive_bytes(limit)
        return None if data is None else decode_message(data)

    async def receive_bytes(self, limit: int = MAX_MESSAGE) -> bytes | None:
        """Returns the next message without decoding it, or None if the stream has ended."""
        size = await self.receive_size(limit)
        return None if size is None else await self.read_exactly(size)

    async def receive_size(self, limit: int = MAX_MESSAGE) -> int | None:
        """Reads the length that comes before the next message. Returns None if the stream has ended."""
        header = await self.read_exactly(4)
        if header is None:
            return None
        size = int.from_bytes(header)
        if size > limit:
            raise ProtocolError(f"a message of {size} bytes is over the limit of {limit}")
        return size

    async def read_exactly(self, size: int) -> bytes | None:
        """Returns the next `size` bytes, or None if the stream ends before that many have arrived."""
        data = bytearray()
        while len(data) < size:
            piece = await self.read(size - len(data))
            if not piece:
                return None
            data += piece
        return bytes(data)

    def note(self, message: Message) -> None:
        """Sends a small message to the other end's `on_note`. It overtakes any data that has not been read yet."""
        self._send(Kind.NOTE, encode_message(message))

    def close(self, result: Message | None = None) -> None:
        self._send(Kind.CLOSE, encode_message(result or {}))
        self._end()

    async def result(self) -> Message:
        """Waits for the other end to close the stream, and returns the result that it sent."""
        await self.closed.wait()
        if self._lost:
            raise LinkLostError
        return self._result

    def _send(self, kind: Kind, payload: bytes = b"") -> None:
        if not self.closed.is_set():
            self._link.send(Frame(kind, self._number, payload))

    def _end(self, lost: bool = False) -> None:
        if lost:
            self._lost = True
        self._link.streams.pop(self._number, None)
        for event in (self.closed, self._readable, self._writable):
            event.set()

    def _take(self, frame: Frame) -> None:
        if frame.kind in (Kind.DATA, Kind.ERRORS):
            self._receive_window -= len(frame.payload) + _FRAME_COST
            if self._receive_window < 0 or self._eof or not frame.payload:
                raise ProtocolError("data that is empty, beyond the window or after the end")
            self._inbox.append((frame.kind, frame.payload))
            self._readable.set()
            if self.on_data:
                self.on_data()
        elif frame.kind is Kind.CREDIT:
            self._credit += int.from_bytes(frame.payload[:5])
            if self._credit > WINDOW:
                raise ProtocolError("credit beyond the window")
            self._writable.set()
        elif frame.kind is Kind.EOF:
            self._eof = True
            self._readable.set()
        elif frame.kind is Kind.CLOSE:
            self._result = decode_message(frame.payload)
            self._end()
        elif self.on_note:
            self.on_note(decode_message(frame.payload))


class Link(Generic[Request]):
    """The streams of one conversation. Stream numbers rise, and are odd from the daemon and even from the guest.

    `Request` is what this end may open a stream with. `requests.py` says what that is for each end of a box's link.
    """

    def __init__(
        self, transport: Transport, nonce: bytes, on_stream: Callable[[Stream], None], *, daemon: bool
    ) -> None:
        self.transport = transport
        self.streams: dict[int, Stream] = {}
        self.lost = asyncio.Event()
        self._nonce = nonce
        self._on_stream = on_stream
        self._last_local_number = 1 if daemon else 0
        self._last_remote_number = 0 if daemon else 1

    async def open(self, request: Request) -> Stream:
        if self.lost.is_set():
            raise LinkLostError
        self._last_local_number += 2
        stream = Stream(self, self._last_local_number)
        self.streams[self._last_local_number] = stream
        self.send(Frame(Kind.OPEN, self._last_local_number))
        try:
            await stream.send(request)
        except StreamClosedError:
            pass  # The stream's result says why.
        except BaseException:
            stream.close()
            raise
        return stream

    async def call(self, request: Request) -> Message:
        """Opens a stream with `request`, and returns the result with which the other end closes it."""
        with await self.open(request) as stream:
            return await stream.result()

    def send(self, frame: Frame) -> None:
        self.transport.write(encode_frame(frame, self._nonce))

    def take(self, frame: Frame) -> None:
        """Handles a frame from the other end. If this raises ProtocolError, the link must be dropped."""
        if frame.kind is not Kind.OPEN:
            # Frames for an unknown stream are ignored, since they may have been sent before it was closed.
            if stream := self.streams.get(frame.stream):
                stream._take(frame)
            return
        if frame.stream <= self._last_remote_number or frame.stream % 2 != self._last_remote_number % 2:
            raise ProtocolError("a stream number out of turn")
        self._last_remote_number = frame.stream
        stream = Stream(self, frame.stream)
        self.streams[frame.stream] = stream
        incoming_count = sum(1 for number in self.streams if number % 2 == frame.stream % 2)
        if incoming_count > MAX_INCOMING_STREAMS:
            message = f"this box already has {MAX_INCOMING_STREAMS} connections open"
            stream.close({"error": {"code": "unavailable", "message": message, "hint": "close some and try again"}})
        else:
            self._on_stream(stream)

    def drop(self) -> None:
        """Marks the link as lost, and ends all of its streams."""
        self.lost.set()
        for stream in list(self.streams.values()):
            stream._end(lost=True)
