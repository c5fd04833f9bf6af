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
        at = 0
        while True:
            if self._nonce is None:
                found = data.find(_MAGIC, at)
                if found < 0 or found + _GREETING.size > len(data):
                    at = max(at, len(data) - _GREETING.size)
                    break
                _, version, nonce = _GREETING.unpack_from(data, found)
                events.append(Greeting(nonce, version))
                self._nonce, at = nonce, found + _GREETING.size
            if len(data) - at < _HEADER.size:
                break
            kind, stream, length = _HEADER.unpack_from(data, at)
            end = at + _HEADER.size + length
            if kind in _KINDS and length <= MAX_PAYLOAD:
                if len(data) < end + NONCE_SIZE:
                    break
                if data[end : end + NONCE_SIZE] == self._nonce:
                    events.append(Frame(_KINDS[kind], stream, data[at + _HEADER.size : end]))
                    at = end + NONCE_SIZE
                    continue
            events.append(OutOfSync())
            self._nonce = None
        self._held = data[at:]
        return events
