"""The link's framing. Both ends import it, and it does no I/O.

A serial port has no connections: after a reconnect or a restore, the tail of an old conversation can run straight
into a new one, cut anywhere. So a conversation opens with a greeting that holds a fresh nonce, and each of its frames
ends with that nonce. The greeting is preceded by enough padding to complete any cut frame, which then fails its nonce
and sends the reader hunting for the greeting. Payloads are never searched while the reader is in step.

    greeting   padding, MAGIC, version (2 bytes), nonce (8)
    frame      kind (1), stream (4), length (4), payload, nonce (8)
"""

import struct
from enum import IntEnum
from typing import NamedTuple

PROTOCOL = 1
MAX_PAYLOAD = 64 * 1024
NONCE_SIZE = 8
READY_NONCE = b"\xff" * NONCE_SIZE
"""The nonce of the greeting that a guest sends when it starts to listen. Anything sent to it earlier is lost."""

_MAGIC = b"\xf5hopd-link\xf6"
_GREETING = struct.Struct(f"!{len(_MAGIC)}sH{NONCE_SIZE}s")
_HEADER = struct.Struct("!BII")
_PADDING = bytes(_HEADER.size + MAX_PAYLOAD + NONCE_SIZE)


class Kind(IntEnum):
    OPEN = 1
    DATA = 2
    ERRORS = 3
    """A second run of bytes in the same stream, for stderr."""
    EOF = 4
    CREDIT = 5
    NOTE = 6
    """A small message that overtakes data, such as a signal."""
    CLOSE = 7


_KINDS = {kind.value: kind for kind in Kind}


class Frame(NamedTuple):
    kind: Kind
    stream: int
    payload: bytes = b""


class Greeting(NamedTuple):
    nonce: bytes
    version: int = PROTOCOL


class OutOfSync:
    """The decoder met bytes that are not a frame of this conversation, and now searches for a greeting."""


def encode_greeting(greeting: Greeting) -> bytes:
    return _PADDING + _GREETING.pack(_MAGIC, greeting.version, greeting.nonce)


def encode_frame(frame: Frame, nonce: bytes) -> bytes:
    if len(frame.payload) > MAX_PAYLOAD:
        raise ValueError(f"a frame holds at most {MAX_PAYLOAD} bytes")
    return b"".join((_HEADER.pack(frame.kind, frame.stream, len(frame.payload)), frame.payload, nonce))


class Decoder:
    """Decodes input that is split anywhere. It never raises, and buffers less than one frame."""

    def __init__(self) -> None:
        self._held = b""
        self._nonce: bytes | None = None

    def feed(self, data: bytes) -> list[Frame | Greeting | OutOfSync]:
        data = self._held + data
        events: list[Frame | Greeting | OutOfSync] = []
        position = 0
        while True:
            if self._nonce is None:
                greeting_start = data.find(_MAGIC, position)
                if greeting_start < 0 or greeting_start + _GREETING.size > len(data):
                    # Keep the tail, which may be the first part of a greeting.
                    position = max(position, len(data) - _GREETING.size)
                    break
                _, version, nonce = _GREETING.unpack_from(data, greeting_start)
                events.append(Greeting(nonce, version))
                self._nonce = nonce
                position = greeting_start + _GREETING.size
            if len(data) - position < _HEADER.size:
                break
            kind, stream, length = _HEADER.unpack_from(data, position)
            payload_start = position + _HEADER.size
            payload_end = payload_start + length
            if kind in _KINDS and length <= MAX_PAYLOAD:
                frame_end = payload_end + NONCE_SIZE
                if len(data) < frame_end:
                    break
                if data[payload_end:frame_end] == self._nonce:
                    events.append(Frame(_KINDS[kind], stream, data[payload_start:payload_end]))
                    position = frame_end
                    continue
            events.append(OutOfSync())
            self._nonce = None
        self._held = data[position:]
        return events
