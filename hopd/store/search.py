"""Decides whether a box matches a search. The database calls the same function, so that there is one rule."""

import json
import unicodedata
from dataclasses import dataclass

from hopd.api.vocabulary import Status

FUNCTION = "box_matches"
"""The name by which SQL calls `box_matches`."""
LONGEST_TEXT = 100_000


@dataclass(frozen=True)
class Search:
    words: str = ""
    """Each of these has to be in the box's name, task or result."""
    statuses: tuple[Status, ...] = ()
    is_wide: bool = False
    """Whether a word may also be in the box's labels, status, state or message."""


EVERY_BOX = Search()


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def box_matches(search: str, labels: str, status: str, *texts: str | None) -> bool:
    """Returns whether every word of the search occurs in the box's labels, its status or one of the texts.

    A word of the form KEY=VALUE has to be the whole of a label, if the box has one with that key. The status also
    matches as a page spells it, with spaces. Only the start of a long text is searched.
    """
    own_labels = {_folded(key): _folded(value) for key, value in json.loads(labels).items()}
    text_starts = [text[:LONGEST_TEXT] for text in texts if text]
    searched = _folded(" ".join([*own_labels, *own_labels.values(), status, status.replace("-", " "), *text_starts]))

    def is_found(word: str) -> bool:
        key, equals, value = word.partition("=")
        if equals and key in own_labels:
            return not value or [value] == own_labels[key].split()[:1]
        return word in searched

    return all(map(is_found, _folded(search).split()))
