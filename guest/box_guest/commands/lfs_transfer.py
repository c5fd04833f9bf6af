"""usage: git-lfs-transfer REPOSITORY upload|download

The server of Git LFS's protocol over SSH, with which `git push` and `git pull` carry a repository's large files. It has
no locks.
"""

import hashlib
import os
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator

from box_guest.protocol.failure import CommandError
from box_guest.protocol.pkt_lines import DELIMITER, FLUSH, MAX_DATA, data_size, pkt_line
from box_guest.saving.git import Git


def run(words: list[str]) -> int:
    if words[1:] not in (["upload"], ["download"]):
        raise CommandError("git-lfs-transfer is for git-lfs", "use git push or git pull")
    folder = os.path.expanduser(words[0].removeprefix("/") if words[0].startswith("/~") else words[0])
    if not os.path.isdir(folder):
        folder += ".git"
    try:
        (git_dir,) = Git(folder).lines("rev-parse", "--path-format=absolute", "--git-common-dir")
        _send([pkt_line("version=1")])
        while _serve(f"{git_dir}/lfs", words[1]):
            pass
    except (OSError, ValueError) as error:
        raise CommandError(f"the transfer of large files failed: {error}", "", 1) from None
    return 0


class _Request:
    """One request on stdin. Creating it reads the command, and skips the arguments. The end of stdin means "quit"."""

    def __init__(self) -> None:
        self._is_over = False
        first_line = next(self.section(), b"quit").decode().strip()
        self.command, _, self.oid = first_line.partition(" ")
        for _argument in self.section():
            pass

    def section(self) -> Iterator[bytes]:
        """Yields the packets up to the next delimiter, or the request's end."""
        while not self._is_over:
            header = sys.stdin.buffer.read(4) or FLUSH
            size = data_size(header)
            self._is_over = header == FLUSH
            if size is None:
                return
            yield sys.stdin.buffer.read(size)


def _serve(store: str, operation: str) -> bool:
    """Answers one request. Returns whether more may follow."""
    request = _Request()
    if request.command == "batch":
        objects = [line.decode().split()[:2] for line in request.section()]
        lines = (f"{oid} {size} {_action_for(store, oid, operation)}" for oid, size in objects)
        _status(200, DELIMITER, *map(pkt_line, lines))
    elif request.command == "put-object" and operation == "upload":
        was_kept = _keep(store, request.oid, request.section())
        _status(200 if was_kept else 400)
    elif request.command in ("get-object", "verify-object") and not os.path.exists(_path(store, request.oid)):
        _status(404, DELIMITER, pkt_line("the box does not have this object"))
    elif request.command == "get-object":
        path = _path(store, request.oid)
        with open(path, "rb") as file:
            sys.stdout.buffer.write(pkt_line("status 200") + pkt_line(f"size={os.path.getsize(path)}") + DELIMITER)
            _send(map(pkt_line, iter(lambda: file.read(MAX_DATA), b"")))
    elif request.command in ("version", "list-lock"):
        _status(200, DELIMITER)
    else:
        _status(200 if request.command in ("verify-object", "quit") else 501)
    return request.command != "quit"


def _action_for(store: str, oid: str, operation: str) -> str:
    """Returns what the client is to do with an object: download one that is here, or upload one that is not."""
    is_here = os.path.exists(_path(store, oid))
    if operation == "download":
        return "download" if is_here else "noop"
    return "noop" if is_here else "upload"


def _path(store: str, oid: str) -> str:
    if not re.fullmatch("[0-9a-f]{64}", oid):
        raise ValueError("an object's id is not valid")
    return f"{store}/objects/{oid[:2]}/{oid[2:4]}/{oid}"


def _keep(store: str, oid: str, pieces: Iterable[bytes]) -> bool:
    """Stores an uploaded object if its content has the hash `oid`, and returns whether it does."""
    path = _path(store, oid)
    folder = os.path.dirname(path)
    os.makedirs(folder, exist_ok=True)
    digest = hashlib.sha256()
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        with open(f"{scratch}/object", "wb") as file:
            for piece in pieces:
                digest.update(piece)
                file.write(piece)
        if digest.hexdigest() == oid:
            os.replace(f"{scratch}/object", path)
    return digest.hexdigest() == oid


def _status(code: int, *packets: bytes) -> None:
    _send([pkt_line(f"status {code}"), *packets])


def _send(packets: Iterable[bytes]) -> None:
    sys.stdout.buffer.writelines(packets)
    sys.stdout.buffer.write(FLUSH)
    sys.stdout.buffer.flush()
