"""Decides whether a box matches a search. The database calls the same function, so that there is one rule."""

import json
import unicodedata

FUNCTION = "box_matches"
"""The name by which SQL calls `box_matches`."""
LONGEST_TEXT = 2000


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def box_matches(search: str, labels: str, status: str, *texts: str | None) -> bool:
    """Returns whether every word of the search occurs in the box's labels, its status or one of the texts.

    The status also matches as a page spells it, with spaces. Only the start of a long text is searched.
    """
    label_pairs = map("=".join, json.loads(labels).items())
    text_starts = [text[:LONGEST_TEXT] for text in texts if text]
    searched = _folded(" ".join([*label_pairs, status, status.replace("-", " "), *text_starts]))
    return all(word in searched for word in _folded(search).split())
