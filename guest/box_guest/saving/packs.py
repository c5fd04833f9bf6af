"""Makes the pack of a repository's saved refs, and an index with which the daemon can join it to other packs."""

import os
from dataclasses import dataclass

from box_guest.saving.files import STORE
from box_guest.saving.repository import Repository

_SMALL_HISTORY = 400 * 1024
_FEW_COMMITS = 500
MOST_UNSHARED_HISTORY = 24 * 1024 * 1024


@dataclass
class Pack:
    data: bytes
    """It has no deltas by offset, so each object's bytes can be moved to another pack as they are."""
    index: bytes
    """For each object in its order: its id, and its offset in four bytes."""
    needs: list[str]
    """The commits that a repository must have, to take the pack."""
    needs_this_disk: bool
    """Some of those are on no remote, and are too large to be in the pack."""


def make_pack(repository: Repository, tips: list[str], base: str | None, held_elsewhere: list[str]) -> Pack:
    """The history that leads to `base` is left out where it is long, and a remote or the owner has it."""
    excluded, needs_this_disk = _history_to_exclude(repository, base, held_elsewhere)
    git = repository.git
    span = [*tips, *(f"^{oid}" for oid in excluded)]
    listed = set(git.lines("rev-list", "--boundary", "--ignore-missing", "--stdin", stdin=span))
    peeled = git.lines("cat-file", "--batch-check=%(objectname) %(objecttype)", stdin=(f"{tip}^{{}}" for tip in tips))
    commits = {line.split()[0] for line in peeled if line.endswith(" commit")}
    needs = sorted({line[1:] for line in listed if line[0] == "-"} | (commits - listed))
    if len(needs) > 1:
        needs = git.lines("merge-base", "--independent", *needs)
    given = "".join(f"{line}\n" for line in [*tips, *(f"^{oid}" for oid in needs)]).encode()
    data = git.bounded("pack-objects", "--revs", "--thin", "--quiet", "--stdout", "--no-use-bitmap-index", stdin=given)
    return Pack(data, _index_of(repository, data), needs, needs_this_disk)


def _history_to_exclude(repository: Repository, base: str | None, held_elsewhere: list[str]) -> tuple[list[str], bool]:
    """A short history is kept whole, so that the branch can be fetched into an empty repository too."""
    if base is None:
        return held_elsewhere, False
    listing = ("rev-list", "--ignore-missing", "--missing=allow-any", "--stdin")

    def size_without(excluded: list[str]) -> int:
        span = [base, *(f"^{oid}" for oid in excluded)]
        return int(repository.git.lines(*listing, "--objects", "--disk-usage", stdin=span)[0])

    if repository.has_its_whole_history:
        is_short = len(repository.git.lines(*listing, f"--max-count={_FEW_COMMITS}", stdin=[base])) < _FEW_COMMITS
        if is_short and size_without([]) <= _SMALL_HISTORY:
            return [], False
    excluded = [*held_elsewhere, *repository.shallow_commits]
    if base in excluded or size_without(excluded) <= MOST_UNSHARED_HISTORY:
        return excluded, False
    return [base, *excluded], True


def _index_of(repository: Repository, pack: bytes) -> bytes:
    """index-pack adds the bases of a thin pack at its end. They are no part of this one."""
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
    return b"".join(bytes.fromhex(oid.decode()) + offset.to_bytes(4) for offset, oid in objects[:count])
