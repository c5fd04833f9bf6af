"""Copies a branch's new Git LFS files, which no pack holds, from the run's machine to a clean machine."""

import hashlib
import os
import re
import shutil
import sys
from collections.abc import Iterable

from box_guest.protocol.failure import CommandError
from box_guest.saving.repository import Repository

_POINTER = re.compile(rb"\nversion https://git-lfs\.github\.com/spec/v1\n(?:ext-.*\n)*oid sha256:([0-9a-f]{64})\n")
_PIECE = 1 << 20


def large_files_in(repository: Repository, span: Iterable[str]) -> dict[str, str]:
    """Returns the local path of each LFS file that the commits in `span` point to, by the file's id."""
    if not os.path.isdir(f"{repository.common_dir}/lfs/objects"):
        return {}
    small_blobs = ("--objects", "--no-object-names", "--filter=combine:object:type=blob+blob:limit=1k")
    listed = repository.git.raw("rev-list", *small_blobs, "--ignore-missing", "--stdin", stdin="\n".join(span).encode())
    ids = map(bytes.decode, _POINTER.findall(repository.git.raw("cat-file", "--batch", stdin=listed)))
    return {oid: _place(repository.common_dir, oid) for oid in ids}


def _place(git_dir: str, oid: str) -> str:
    return f"{git_dir}/lfs/objects/{oid[:2]}/{oid[2:4]}/{oid}"


def send(repository: Repository, span: Iterable[str]) -> None:
    """Writes the LFS files of the commits in `span` to stdout: each file's size in eight bytes, then its content."""
    for path in filter(os.path.exists, large_files_in(repository, span).values()):
        with open(path, "rb") as file:
            sys.stdout.buffer.write(os.fstat(file.fileno()).st_size.to_bytes(8))
            shutil.copyfileobj(file, sys.stdout.buffer)
    sys.stdout.buffer.flush()


def receive(repository: Repository) -> None:
    """Reads what `send` wrote from stdin, and stores the files in the repository.

    Each file is stored under the hash of what arrived, so that none can pass for another.
    """
    folder = f"{repository.common_dir}/lfs"
    os.makedirs(folder, exist_ok=True)
    while header := sys.stdin.buffer.read(8):
        remaining = int.from_bytes(header)
        digest = hashlib.sha256()
        with open(f"{folder}/arriving", "wb") as file:
            while remaining:
                piece = sys.stdin.buffer.read(min(remaining, _PIECE))
                if not piece:
                    break
                file.write(piece)
                digest.update(piece)
                remaining -= len(piece)
        if remaining:
            raise CommandError("a large file was cut short", "", 1)
        place = _place(repository.common_dir, digest.hexdigest())
        os.makedirs(os.path.dirname(place), exist_ok=True)
        os.replace(f"{folder}/arriving", place)
