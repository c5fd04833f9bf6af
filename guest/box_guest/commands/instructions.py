"""The files that a repository's notes for agents import, and that Claude Code would not load.

In a run below the repository's root, it loads an `@path` from outside its folder only once a person has approved that.
"""

import os

_NAMES = ("CLAUDE.md", ".claude/CLAUDE.md", "CLAUDE.local.md")
_MAX_SIZE = 256 * 1024
_MAX_IMPORT_DEPTH = 4


def read_outer_imports(folder: str) -> str:
    """What the notes of the folders above this one import from outside it, outermost first."""
    folders = [folder]
    while folders[0] != "/":
        folders.insert(0, os.path.dirname(folders[0]))
    found: dict[str, str] = {}
    notes = {os.path.join(place, name): place for place in folders[:-1] for name in _NAMES}
    for path, place in notes.items():
        _gather(path, place, found, 0)
    outer = (path for path in found if path not in notes and not path.startswith(f"{folder}/"))
    return "".join(f"\n\nContents of {path}:\n\n{found[path]}" for path in outer)[:_MAX_SIZE]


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
