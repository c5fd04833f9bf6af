"""Writes the message of the commit that holds what a run left uncommitted."""

import os
from collections.abc import Mapping

from box_guest.saving.git import Entry

_LONGEST_SUBJECT = 72
_MOST_NAMED = 3


def commit_message(subject: str, new: Mapping[str, Entry | None], old: Mapping[str, Entry]) -> str:
    """Returns a message that names the changed files: in its body, or in its subject if `subject` is empty."""
    verbs = {_verb(old.get(path), entry) for path, entry in new.items()}
    verb = verbs.pop() if len(verbs) == 1 else "Update"
    paths = sorted(map(_on_one_line, new))
    if subject:
        return f"{subject}\n\n{_summary(verb, paths, _MOST_NAMED)}.\n"
    # Name as many of the files as fit in a subject.
    summaries = (_summary(verb, paths, count) for count in range(_MOST_NAMED, -1, -1))
    return next(summary for summary in summaries if len(summary) <= _LONGEST_SUBJECT) + "\n"


def _verb(old: Entry | None, new: Entry | None) -> str:
    if new is None:
        return "Remove"
    return "Add" if old is None else "Update"


def _on_one_line(path: str) -> str:
    """Returns the path as valid UTF-8, with each run of white space turned into one space."""
    return " ".join(os.fsencode(path).decode(errors="replace").split())


def _summary(verb: str, paths: list[str], count: int) -> str:
    """Returns a phrase such as "Add a, b and 3 other files", which names at most `count` of the paths."""
    items = paths[:count]
    unnamed = len(paths[count:])
    if unnamed:
        noun = "file" if unnamed == 1 else "files"
        items.append(f"{unnamed:,} other {noun}" if count else f"{unnamed:,} {noun}")
    if len(items) == 1:
        return f"{verb} {items[0]}"
    return f"{verb} {', '.join(items[:-1])} and {items[-1]}"
