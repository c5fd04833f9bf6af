"""Reads the files that a repository's notes for agents import, and that Claude Code would not load.

In a run below the repository's root, Claude Code loads an `@path` from outside the working folder only once a person
has approved that.
"""

import os

_NAMES = ("CLAUDE.md", ".claude/CLAUDE.md", "CLAUDE.local.md")
_MAX_SIZE = 256 * 1024
_MAX_IMPORT_DEPTH = 4


def read_outer_imports(folder: str) -> str:
    """Returns the text of the files outside `folder` that the notes in the folders above it import, outermost first."""
    folders = [folder]
    while folders[0] != "/":
        folders.insert(0, os.path.dirname(folders[0]))
    texts: dict[str, str] = {}
    notes = {os.path.join(place, name): place for place in folders[:-1] for name in _NAMES}
    for path, place in notes.items():
        _gather(path, place, texts, 0)
    outer = (path for path in texts if path not in notes and not path.startswith(f"{folder}/"))
    return "".join(f"\n\nContents of {path}:\n\n{texts[path]}" for path in outer)[:_MAX_SIZE]


def _gather(path: str, top: str, texts: dict[str, str], depth: int) -> None:
    """Adds a file's text to `texts`, by its real path, and does the same for each file that it imports."""
    path = os.path.realpath(path)
    # Only files under `top` are read: a repository may pull in its own files, but not the rest of the box.
    if path in texts or not path.startswith(top.rstrip("/") + "/") or not os.path.isfile(path):
        return
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            texts[path] = file.read(_MAX_SIZE)
    except OSError:
        return
    if depth >= _MAX_IMPORT_DEPTH:
        return
    for word in texts[path].split():
        if word.startswith("@") and "\0" not in word:
            imported = os.path.join(os.path.dirname(path), word[1:].rstrip(".,;:)"))
            _gather(imported, top, texts, depth + 1)
