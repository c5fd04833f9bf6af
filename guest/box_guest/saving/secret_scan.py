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
    """Returns the name and place of a secret that pushing `tip` would publish, or None if there is none.

    `forms` maps each text to look for to its secret's name. A text that the base's files have too does not count.
    """
    git = repository.git
    names = {form.encode(errors="replace"): name for form, name in forms.items()}
    remote_refs = git.lines("ls-remote", "--", destination, allowed=(0, 128))
    span = [tip, *(f"^{line.split()[0]}" for line in remote_refs)]
    if destination == "origin":
        span += [f"^{oid}" for ref, oid in repository.refs.items() if ref.startswith("refs/remotes/origin/")]
    places = dict(_search(repository, span, set(names)))
    if places and base:
        base_tree = git.lines("rev-parse", f"{base}^{{tree}}")
        for form, _ in _search(repository, base_tree, set(places)):
            del places[form]
    if not places:
        return None
    form, place = next(iter(places.items()))
    return {"secret": names[form], "place": place}


def _search(repository: Repository, span: list[str], forms: set[bytes]) -> Iterator[tuple[bytes, str]]:
    """Yields each form that the objects in `span` or their large files hold, with the first place that has it."""
    unseen = set(forms)
    with repository.git.start("cat-file", "--batch") as reader:
        assert reader.stdin and reader.stdout
        for line in repository.git.lines("rev-list", "--objects", "--ignore-missing", "--stdin", stdin=span):
            oid, _, path = line.partition(" ")
            reader.stdin.write(f"{oid}\n".encode())
            reader.stdin.flush()
            _, kind, size = reader.stdout.readline().split()
            for form in _forms_in(reader.stdout, int(size) + 1, unseen):  # A newline follows each object.
                unseen.remove(form)
                yield form, _describe_place(kind, oid, path)
    for path in filter(os.path.exists, large_files_in(repository, span).values()):
        with open(path, "rb") as file:
            for form in _forms_in(file, os.path.getsize(path), unseen):
                unseen.remove(form)
                yield form, f"the large file {os.path.basename(path)[:12]}"


def _describe_place(kind: bytes, oid: str, path: str) -> str:
    if kind == b"blob":
        return path
    if kind == b"tree":
        return f"the name of a file in {path or '.'}"
    return f"the commit {oid[:12]}"


def _forms_in(source: IO[bytes], size: int, forms: set[bytes]) -> list[bytes]:
    """Reads exactly `size` bytes from the source, and returns the forms that occur in them."""
    matches: set[bytes] = set()
    overlap = max(map(len, forms), default=1)  # A form may span two pieces.
    window = b""
    while size:
        piece = source.read(min(size, _PIECE))
        if not piece:
            break
        size -= len(piece)
        window = window[-overlap:] + piece
        matches |= {form for form in forms if form in window}
    return sorted(matches)
