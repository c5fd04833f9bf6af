"""Unix sockets in a box's folder, however long its path: an address holds only 107 bytes."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def _short_address(path: Path) -> Iterator[str]:
    """Yields a short path to the same file, through a descriptor of its folder. It is valid only in the block."""
    folder = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


def listen_at(path: Path) -> socket.socket:
    """Returns a listening socket to pass to a machine.

    The socket is bound before the machine starts, so connecting to it never races with the start.
    """
    path.unlink(missing_ok=True)
    with _short_address(path) as address:
        return socket.create_server(address, family=socket.AF_UNIX)


def connect_to(path: Path) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.setblocking(False)
        with _short_address(path) as address:
            connection.connect(address)
    except OSError:
        connection.close()
        raise
    return connection
