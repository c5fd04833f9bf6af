"""Tells from a client's first bytes what it speaks and, for TLS, which server it names."""

import re
from dataclasses import dataclass
from typing import Literal

# These are TLS's numbers for a type of record, a type of handshake message, and an extension.
_HANDSHAKE = 22
_CLIENT_HELLO = 1
_SERVER_NAME = 0

MAX_BYTES = 64 * 1024
_METHOD = re.compile(rb"[A-Za-z-]*+([ \t]|\Z)")


@dataclass(frozen=True)
class Opening:
    """What a client's first bytes show."""

    protocol: Literal["tls", "http", "ssh", "other"]
    server_name: str | None = None


def sniff(data: bytes) -> Opening | None:
    """Returns what the bytes begin, or None if there are too few to tell. Raises ValueError for malformed TLS."""
    if data[:1] == bytes([_HANDSHAKE]):
        hello = _client_hello(data)
        return None if hello is None else Opening("tls", _server_name(hello))
    if data.startswith(b"SSH-"):
        return Opening("ssh")
    line, newline, _ = data.lstrip().partition(b"\n")
    if b" HTTP/" in line.upper().replace(b"\t", b" "):
        return Opening("http")
    if not newline and _METHOD.match(line):
        return None  # The unfinished line may yet turn out to be an HTTP request's.
    return Opening("other")


def _client_hello(data: bytes) -> bytes | None:
    """Returns the body of the ClientHello, which may be spread over many records, or None if it is incomplete."""
    message = b""
    start = 0
    # A message has a header of 4 bytes, whose last 3 are its length. A record has one of 5, whose last 2 are.
    while len(message) < 4 or len(message) < 4 + int.from_bytes(message[1:4]):
        end = start + 5 + int.from_bytes(data[start + 3 : start + 5])
        if len(data) < end:
            return None
        if data[start] != _HANDSHAKE:
            raise ValueError("a hello is interrupted")
        message += data[start + 5 : end]
        start = end
    if message[0] != _CLIENT_HELLO:
        raise ValueError("not a hello")
    return message[4 : 4 + int.from_bytes(message[1:4])]


def _take(data: bytes, width: int) -> tuple[bytes, bytes]:
    """Splits off a field whose first `width` bytes are its length. Returns its content, and the bytes after it."""
    end = width + int.from_bytes(data[:width])
    if len(data) < end:
        raise ValueError("a field runs past its end")
    return data[width:end], data[end:]


def _server_name(hello: bytes) -> str | None:
    # Skip the version and the random bytes, and then the TLS session's id, the ciphers and the compression methods.
    rest = hello[34:]
    for width in (1, 2, 1):
        rest = _take(rest, width)[1]
    extensions = _take(rest, 2)[0] if rest else b""
    names = []
    while extensions:
        kind = int.from_bytes(extensions[:2])
        body, extensions = _take(extensions[2:], 2)
        entries = _take(body, 2)[0] if kind == _SERVER_NAME else b""
        while entries:
            name, entries = _take(entries[1:], 2)
            names.append(name.decode("ascii"))
    if len(names) > 1:
        raise ValueError("more than one server name")
    return names[0] if names else None
