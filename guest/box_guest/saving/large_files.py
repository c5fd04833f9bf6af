"""A branch's new Git LFS files, which no pack holds. They go from the run's machine to a clean one as they are."""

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
    """Where this machine has each one that those commits point to, by its id."""
    if not os.path.isdir(f"{repository.common_dir}/lfs/objects"):
        return {}
    small = ("--objects", "--no-object-names", "--filter=combine:object:type=blob+blob:limit=1k")
    listed = repository.git.raw("rev-list", *small, "--ignore-missing", "--stdin", stdin="\n".join(span).encode())
    ids = map(bytes.decode, _POINTER.findall(repository.git.raw("cat-file", "--batch", stdin=listed)))
    return {oid: _place(repository.common_dir, oid) for oid in ids}


def _place(git_dir: str, oid: str) -> str:
    return f"{git_dir}/lfs/objects/{oid[:2]}/{oid[2:4]}/{oid}"


def send(repository: Repository, span: Iterable[str]) -> None:
    """Writes each file's size in eight bytes, and then its content."""
    for path in filter(os.path.exists, large_files_in(repository, span).values()):
        with open(path, "rb") as file:
            sys.stdout.buffer.write(os.fstat(file.fileno()).st_size.to_bytes(8))
            shutil.copyfileobj(file, sys.stdout.buffer)
    sys.stdout.buffer.flush()


def receive(repository: Repository) -> None:
    """Each is stored under the hash of what arrived, so that none can pass for another."""
    os.makedirs(folder := f"{repository.common_dir}/lfs", exist_ok=True)
    while header := sys.stdin.buffer.read(8):
        left, digest = int.from_bytes(header), hashlib.sha256()
        with open(f"{folder}/arriving", "wb") as file:
            while left and (piece := sys.stdin.buffer.read(min(left, _PIECE))):
                file.write(piece)
                digest.update(piece)
                left -= len(piece)
        if left:
            raise CommandError("a large file was cut short", "", 1)
        os.makedirs(os.path.dirname(place := _place(repository.common_dir, digest.hexdigest())), exist_ok=True)
        os.replace(f"{folder}/arriving", place)
