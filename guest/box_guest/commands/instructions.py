"""A repository's notes for agents.

Claude Code loads CLAUDE.md only together with the repository's settings, which can run hooks and redirect the API.
So the settings stay off, and the notes are gathered here.
"""

import os

_NAMES = ("CLAUDE.md", ".claude/CLAUDE.md", "CLAUDE.local.md")
_MAX_SIZE = 256 * 1024
_MAX_IMPORT_DEPTH = 4


def read_instructions(folder: str) -> str:
    """The files of this folder and those above it, outermost first, with the files that they import by `@path`."""
    folders = [folder]
    while folders[0] != "/":
        folders.insert(0, os.path.dirname(folders[0]))
    found: dict[str, str] = {}
    for place in folders:
        for name in _NAMES:
            _gather(os.path.join(place, name), place, found, 0)
    return "".join(f"\n\nContents of {path}:\n\n{text}" for path, text in found.items())[:_MAX_SIZE]


def _gather(path: str, top: str, found: dict[str, str], depth: int) -> None:
    path = os.path.realpath(path)
    # A repository may pull in its own files, but not the rest of the box.
    if path in found or not path.startswith(top.rstrip("/") + "/") or not os.path.isfile(path):
        return
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            found[path] = file.read(_MAX_SIZE)
    except OSError:
        return
    for word in found[path].split() if depth < _MAX_IMPORT_DEPTH else ():
        if word.startswith("@") and "\0" not in word:
            _gather(os.path.join(os.path.dirname(path), word[1:].rstrip(".,;:)")), top, found, depth + 1)
