"""How a command reaches the daemon: through the supervisor, which also carries the call across a lost link.

The format is marshal, because it is built in and json would double the command's start-up.
"""

import _socket
import marshal
import os

from box_guest.protocol import CALL_SOCKET
from box_guest.protocol.failure import CommandError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def call(op: str, **fields: object) -> "dict[str, Any]":
    """Calls the daemon, prints any output that it sends meanwhile, and returns its reply."""
    connection = _socket.socket(_socket.AF_UNIX)
    try:
        try:
            connection.connect(CALL_SOCKET)
        except OSError as error:
            raise CommandError(f"the supervisor is out of reach: {error.strerror}", "is this a hopd box?", 1) from None
        request = marshal.dumps({"op": op, **fields})
        connection.sendall(len(request).to_bytes(4) + request)
        with open(connection.fileno(), "rb", closefd=False) as replies:
            while size := int.from_bytes(replies.read(4)):
                message = marshal.loads(replies.read(size))
                show(2, message.get("stderr", ""))
                show(1, message.get("stdout", ""))
                if fault := message.get("error"):
                    raise CommandError(fault["message"], fault["hint"], 2 if fault["code"] == "usage" else 1)
                if "reply" in message:
                    return dict(message["reply"])
    finally:
        connection.close()
    raise CommandError("the supervisor hung up", "try again", 1)


def show(descriptor: int, text: str) -> None:
    """Writes all of the text to a descriptor, even a non-blocking one. Exits with status 141 if that fails."""
    data = text.encode(errors="replace")
    try:
        while data:
            try:
                data = data[os.write(descriptor, data) :]
            except BlockingIOError:
                import select

                select.select([], [descriptor], [])
    except OSError:
        raise SystemExit(141) from None  # Nobody is reading any more.
