"""Tells from a client's first bytes what it speaks and, for TLS, which server it names."""

import re
from dataclasses import dataclass
from typing import Literal

_HANDSHAKE, _CLIENT_HELLO, _SERVER_NAME = 22, 1, 0
MAX_BYTES = 64 * 1024
_METHOD = re.compile(rb"[A-Za-z-]*+([ \t]|\Z)")


@dataclass(frozen=True)
class Opening:
    protocol: Literal["tls", "http", "ssh", "other"]
    server_name: str | None = None


def sniff(data: bytes) -> Opening | None:
    """None until there is enough to tell. Raises ValueError for TLS that is malformed."""
    if data[:1] == bytes([_HANDSHAKE]):
        hello = _client_hello(data)
        return None if hello is None else Opening("tls", _server_name(hello))
    if data.startswith(b"SSH-"):
        return Opening("ssh")
    line, ended, _ = data.lstrip().partition(b"\n")
    if b" HTTP/" in line.upper().replace(b"\t", b" "):
        return Opening("http")
    return None if not ended and _METHOD.match(line) else Opening("other")


def _client_hello(data: bytes) -> bytes | None:
    """A hello may be spread over many records."""
    message, at = b"", 0
    while len(message) < 4 or len(message) < 4 + int.from_bytes(message[1:4]):
        end = at + 5 + int.from_bytes(data[at + 3 : at + 5])
        if len(data) < end:
            return None
        if data[at] != _HANDSHAKE:
            raise ValueError("a hello is interrupted")
        message, at = message + data[at + 5 : end], end
    if message[0] != _CLIENT_HELLO:
        raise ValueError("not a hello")
    return message[4 : 4 + int.from_bytes(message[1:4])]


def _take(data: bytes, width: int) -> tuple[bytes, bytes]:
    """A field that starts with its length, and what follows it."""
    end = width + int.from_bytes(data[:width])
    if len(data) < end:
        raise ValueError("a field runs past its end")
    return data[width:end], data[end:]


def _server_name(hello: bytes) -> str | None:
    rest = hello[34:]  # After the version and the random bytes come the session, the ciphers and the compression.
    for width in (1, 2, 1):
        rest = _take(rest, width)[1]
    extensions, names = _take(rest, 2)[0] if rest else b"", []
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
