"""A saved diff, file by file, cut to what a page can hold."""

import re
from dataclasses import dataclass, field

_MOST_LINES, _LINES_PER_FILE, _MOST_FILES = 6000, 1500, 300
_LONGEST_LINE = 500
_KINDS = {"+": "added", "-": "removed", "@": "place"}


@dataclass
class FileChange:
    path: str
    added: int
    removed: int
    note: str
    lines: list[tuple[str, str]] = field(default_factory=list)
    hidden: int = 0


def split_patch(patch: bytes) -> tuple[list[FileChange], int]:
    """Also returns how many files were left out."""
    pieces, files, room = f"\n{patch.decode(errors='replace')}".split("\ndiff --git ")[1:], [], _MOST_LINES
    for piece in pieces[:_MOST_FILES]:
        head, marker, rest = piece.partition("\n@@")
        names, body = head.partition("\n")[0], marker + rest
        notes = re.findall(r"\n(new file|deleted file|new mode \d+|GIT binary)", head)
        # Both halves name the same file, since renames are not looked for.
        path = names[len(names) // 2 + 1 :].strip('"').removeprefix("b/")[:_LONGEST_LINE]
        change = FileChange(path, body.count("\n+"), body.count("\n-"), ", ".join(notes[:3]).replace("GIT ", ""))
        shown = min(room, _LINES_PER_FILE)
        lines = body.strip("\n").split("\n", shown)[:shown] if body else []
        change.lines = [(_KINDS.get(it[:1], ""), it[:_LONGEST_LINE] + " …" * (len(it) > _LONGEST_LINE)) for it in lines]
        change.hidden, room = body.rstrip("\n").count("\n") - len(lines), room - len(lines)
        files.append(change)
    return files, len(pieces) - len(files)
