"""Looks for secrets in all that a push would send: each version of each file, their names, and the commits."""

import os
from collections.abc import Iterator
from typing import IO

from box_guest.saving.large_files import large_files_in
from box_guest.saving.repository import Repository

_PIECE = 1 << 20


def find_secret(
    repository: Repository, destination: str, tip: str, base: str | None, forms: dict[str, str]
) -> dict[str, str] | None:
    """`forms` has each text to look for, with its secret's name. One that the base has too is no secret."""
    git, wanted = repository.git, {form.encode(errors="replace"): name for form, name in forms.items()}
    listed = git.lines("ls-remote", "--", destination, allowed=(0, 128))
    span = [tip, *(f"^{line.split()[0]}" for line in listed)]
    if destination == "origin":
        span += [f"^{oid}" for ref, oid in repository.refs.items() if ref.startswith("refs/remotes/origin/")]
    found = dict(_search(repository, span, set(wanted)))
    if found and base:
        for form, _ in _search(repository, git.lines("rev-parse", f"{base}^{{tree}}"), set(found)):
            del found[form]
    return next(({"secret": wanted[form], "place": place} for form, place in found.items()), None)


def _search(repository: Repository, span: list[str], forms: set[bytes]) -> Iterator[tuple[bytes, str]]:
    """Yields each form once, with the first place that has it."""
    left = set(forms)
    with repository.git.start("cat-file", "--batch") as reader:
        assert reader.stdin and reader.stdout
        for line in repository.git.lines("rev-list", "--objects", "--ignore-missing", "--stdin", stdin=span):
            oid, _, path = line.partition(" ")
            reader.stdin.write(f"{oid}\n".encode())
            reader.stdin.flush()
            _, kind, size = reader.stdout.readline().split()
            place = {b"blob": path, b"tree": f"the name of a file in {path or '.'}"}.get(kind, f"the commit {oid[:12]}")
            for form in _forms_in(reader.stdout, int(size) + 1, left):
                left.remove(form)
                yield form, place
    for path in filter(os.path.exists, large_files_in(repository, span).values()):
        with open(path, "rb") as file:
            for form in _forms_in(file, os.path.getsize(path), left):
                left.remove(form)
                yield form, f"the large file {os.path.basename(path)[:12]}"


def _forms_in(source: IO[bytes], size: int, forms: set[bytes]) -> list[bytes]:
    """Reads exactly that many bytes."""
    found: set[bytes] = set()
    overlap, window = max(map(len, forms), default=1), b""
    while size and (piece := source.read(min(size, _PIECE))):
        size, window = size - len(piece), window[-overlap:] + piece
        found |= {form for form in forms if form in window}
    return sorted(found)
