"""Words the commit that holds what a run left uncommitted."""

import os
from collections.abc import Mapping

from box_guest.saving.git import Entry

_LONGEST_SUBJECT = 72
_MOST_NAMED = 3


def commit_message(subject: str, new: Mapping[str, Entry | None], old: Mapping[str, Entry]) -> str:
    """With no `subject`, that names the files."""
    verbs = {"Remove" if entry is None else "Update" if path in old else "Add" for path, entry in new.items()}
    verb = verbs.pop() if len(verbs) == 1 else "Update"
    paths = sorted(" ".join(os.fsencode(path).decode(errors="replace").split()) for path in new)
    if subject:
        return f"{subject}\n\n{_naming(verb, paths, _MOST_NAMED)}.\n"
    wordings = (_naming(verb, paths, count) for count in range(_MOST_NAMED, -1, -1))
    return next(wording for wording in wordings if len(wording) <= _LONGEST_SUBJECT) + "\n"


def _naming(verb: str, paths: list[str], count: int) -> str:
    words, rest = paths[:count], len(paths[count:])
    if rest:
        words.append(f"{rest:,} {'other ' * bool(count)}file{'s' * (rest != 1)}")
    return f"{verb} {', '.join(words[:-1])}{' and ' * (len(words) > 1)}{words[-1]}"
