"""Makes the pack of a repository's saved refs, and an index with which the daemon can join it to other packs."""

import hashlib
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from box_guest.saving.files import STORE
from box_guest.saving.repository import Repository

_SMALL_HISTORY = 400 * 1024
_FEW_COMMITS = 500
MOST_UNSHARED_HISTORY = 24 * 1024 * 1024


@dataclass
class Pack:
    data: bytes
    """The git pack. It has no deltas by offset, so each object's bytes can be moved to another pack as they are."""
    index: bytes
    """A row for each object, in the pack's order: the object's id, and then its offset in four bytes."""
    needs: list[str]
    """The commits that a repository must have, to take the pack."""
    needs_this_disk: bool
    """Whether some of the needed commits are on no remote, and too large to be in the pack."""


class _History(NamedTuple):
    """What becomes of the history that leads to a branch's base."""

    excluded: list[str]
    """The commits that are left out of the pack, with their ancestors."""
    is_long_and_included: bool = False
    needs_this_disk: bool = False


def make_pack(repository: Repository, tips: list[str], base: str | None, held_elsewhere: list[str]) -> Pack:
    """Packs the tips. The history that leads to `base` is left out if it is long, and a remote or the owner has it."""
    git = repository.git
    key: list[object] = ["history", repository.folder, base, held_elsewhere]
    history = _History(*json.loads(_cached(key, _plan_history_as_json, repository, base, held_elsewhere)))
    span = [*tips, *(f"^{oid}" for oid in history.excluded)]
    listed = set(git.lines("rev-list", "--boundary", "--ignore-missing", "--stdin", stdin=span))
    peeled = git.lines("cat-file", "--batch-check=%(objectname) %(objecttype)", stdin=(f"{tip}^{{}}" for tip in tips))
    tip_commits = {line.split()[0] for line in peeled if line.endswith(" commit")}
    # The pack needs the excluded commits at its boundary, and any tip that is itself excluded.
    boundary = {line[1:] for line in listed if line[0] == "-"}
    needs = sorted(boundary | (tip_commits - listed))
    if len(needs) > 1:
        needs = git.lines("merge-base", "--independent", *needs)
    if not (base and base in listed and history.is_long_and_included):
        data = _pack_of(repository, tips, needs)
        return Pack(data, _index_of(repository, data), needs, history.needs_this_disk)
    # The history is packed once, and comes first. So each save has the same bytes for it, and only one stores them.
    old = _cached(["pack", base, needs], _pack_of, repository, [base], needs)
    old_index = _cached(["index", base, needs], _index_of, repository, old)
    new = _pack_of(repository, tips, [base, *needs])
    data, index = _joined(repository.object_format, old, old_index, new, _index_of(repository, new))
    return Pack(data, index, needs, needs_this_disk=False)


def _cached(key: list[object], make: Callable[..., bytes], *arguments: object) -> bytes:
    """Returns `make(*arguments)`. The result is kept in the store under `key`, for the later saves of this machine."""
    path = f"{STORE}/kept-{hashlib.sha256(json.dumps(key).encode()).hexdigest()}"
    if not os.path.exists(path):
        with open(f"{path}.new", "wb") as new:
            new.write(make(*arguments))
            new.flush()
            os.fsync(new.fileno())
        os.replace(f"{path}.new", path)
    with open(path, "rb") as file:
        return file.read()


def _plan_history_as_json(repository: Repository, base: str | None, held_elsewhere: list[str]) -> bytes:
    return json.dumps(_plan_history(repository, base, held_elsewhere)).encode()


def _plan_history(repository: Repository, base: str | None, held_elsewhere: list[str]) -> _History:
    """Decides how much of the history that leads to `base` goes in the pack.

    A short history is kept whole, so that the branch can be fetched into an empty repository too.
    """
    if base is None:
        return _History(held_elsewhere)
    listing = ("rev-list", "--ignore-missing", "--missing=allow-any", "--stdin")

    def size_without(excluded: list[str]) -> int:
        span = [base, *(f"^{oid}" for oid in excluded)]
        return int(repository.git.lines(*listing, "--objects", "--disk-usage", stdin=span)[0])

    if repository.has_its_whole_history:
        is_short = len(repository.git.lines(*listing, f"--max-count={_FEW_COMMITS}", stdin=[base])) < _FEW_COMMITS
        if is_short and size_without([]) <= _SMALL_HISTORY:
            return _History([])
    excluded = [*held_elsewhere, *repository.shallow_commits]
    size = 0 if base in excluded else size_without(excluded)
    if size > MOST_UNSHARED_HISTORY:
        return _History([base, *excluded], needs_this_disk=True)
    return _History(excluded, is_long_and_included=size > _SMALL_HISTORY)


def _pack_of(repository: Repository, tips: list[str], bases: list[str]) -> bytes:
    """Returns a thin pack of what the tips have and the bases do not."""
    span = [*tips, *(f"^{oid}" for oid in bases)]
    revisions = "".join(f"{line}\n" for line in span).encode()
    # With several threads, the same objects would give different bytes each time.
    options = ("--revs", "--thin", "--quiet", "--stdout", "--no-use-bitmap-index", "--threads=1")
    return repository.git.bounded("pack-objects", *options, stdin=revisions)


def _joined(object_format: str, old: bytes, old_index: bytes, new: bytes, new_index: bytes) -> tuple[bytes, bytes]:
    """Joins two packs, and returns the result and its index.

    An object of the new pack that the old pack has too, as after a revert, is left out.
    """
    checksum = hashlib.new(object_format, usedforsecurity=False)
    id_size = checksum.digest_size
    row_size = id_size + 4
    known = {old_index[start : start + id_size] for start in range(0, len(old_index), row_size)}
    rows = [new_index[start : start + row_size] for start in range(0, len(new_index), row_size)]
    # A pack ends with a checksum, which is as long as an id.
    offsets = [*(int.from_bytes(row[id_size:]) for row in rows), len(new) - id_size]
    data = bytearray(old[:-id_size])
    index = bytearray(old_index)
    for row, (start, end) in zip(rows, pairwise(offsets), strict=True):
        if row[:id_size] not in known:
            index += row[:id_size] + len(data).to_bytes(4)
            data += new[start:end]
    data[8:12] = (len(index) // row_size).to_bytes(4)  # This field of the header is the number of objects.
    checksum.update(data)
    return bytes(data + checksum.digest()), bytes(index)


def _index_of(repository: Repository, pack: bytes) -> bytes:
    """Returns a pack's index, in the form of `Pack.index`."""
    count = int.from_bytes(pack[8:12])
    if not count:
        return b""
    completed = f"{STORE}/indexed"
    try:
        repository.git.raw("index-pack", "--stdin", "--fix-thin", "--no-rev-index", f"{completed}.pack", stdin=pack)
        with open(f"{completed}.idx", "rb") as file:
            listed = repository.git.raw("show-index", f"--object-format={repository.object_format}", stdin=file.read())
    finally:
        for path in filter(os.path.exists, (f"{completed}.pack", f"{completed}.idx")):
            os.unlink(path)
    objects = sorted((int(offset), oid) for offset, oid, *_ in map(bytes.split, listed.splitlines()))
    # index-pack adds the bases of a thin pack at its end. They are not in `pack`, so they are cut off here.
    return b"".join(bytes.fromhex(oid.decode()) + offset.to_bytes(4) for offset, oid in objects[:count])
