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
    try:
        (git_dir,) = Git(folder if os.path.isdir(folder) else f"{folder}.git").lines(
            "rev-parse", "--path-format=absolute", "--git-common-dir"
        )
        _send([pkt_line("version=1")])
        while _serve(f"{git_dir}/lfs", words[1]):
            pass
    except (OSError, ValueError) as error:
        raise CommandError(f"the transfer of large files failed: {error}", "", 1) from None
    return 0


class _Request:
    def __init__(self) -> None:
        self._is_over = False
        self.command, _, self.oid = next(self.section(), b"quit").decode().strip().partition(" ")
        for _argument in self.section():
            pass

    def section(self) -> Iterator[bytes]:
        """The packets up to the next delimiter, or the request's end."""
        while not self._is_over:
            size = data_size(header := sys.stdin.buffer.read(4) or FLUSH)
            self._is_over = header == FLUSH
            if size is None:
                return
            yield sys.stdin.buffer.read(size)


def _serve(store: str, operation: str) -> bool:
    """Answers one request. Returns whether more may follow."""
    request = _Request()
    if request.command == "batch":
        asked = [line.decode().split()[:2] for line in request.section()]
        wanted = operation == "download"
        lines = (
            f"{oid} {size} {operation if os.path.exists(_path(store, oid)) == wanted else 'noop'}"
            for oid, size in asked
        )
        _status(200, DELIMITER, *map(pkt_line, lines))
    elif request.command == "put-object" and operation == "upload":
        _status(200 if _keep(store, request.oid, request.section()) else 400)
    elif request.command in ("get-object", "verify-object") and not os.path.exists(_path(store, request.oid)):
        _status(404, DELIMITER, pkt_line("the box does not have this object"))
    elif request.command == "get-object":
        with open(path := _path(store, request.oid), "rb") as file:
            sys.stdout.buffer.write(pkt_line("status 200") + pkt_line(f"size={os.path.getsize(path)}") + DELIMITER)
            _send(map(pkt_line, iter(lambda: file.read(MAX_DATA), b"")))
    elif request.command in ("version", "list-lock"):
        _status(200, DELIMITER)
    else:
        _status(200 if request.command in ("verify-object", "quit") else 501)
    return request.command != "quit"


def _path(store: str, oid: str) -> str:
    if not re.fullmatch("[0-9a-f]{64}", oid):
        raise ValueError("an object's id is not valid")
    return f"{store}/objects/{oid[:2]}/{oid[2:4]}/{oid}"


def _keep(store: str, oid: str, pieces: Iterable[bytes]) -> bool:
    os.makedirs(folder := os.path.dirname(path := _path(store, oid)), exist_ok=True)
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
