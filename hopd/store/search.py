"""Whether a box matches what someone has typed. The database calls this too, so that there is one rule."""

import json
import unicodedata

FUNCTION = "box_matches"
LONGEST_TEXT = 2000


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def box_matches(search: str, labels: str, status: str, *texts: str | None) -> bool:
    """Each word must be somewhere in the box's labels, its status as a page spells it, or the start of a text."""
    pairs = map("=".join, json.loads(labels).items())
    found = _folded(" ".join([*pairs, status, status.replace("-", " "), *(it[:LONGEST_TEXT] for it in texts if it)]))
    return all(word in found for word in _folded(search).split())
