"""Splits what ssh delivers into words.

The client's shell has already taken the quotes that the user typed, so a quote that is left is usually text, as in
don't. Only a word that is quoted from end to end, or from its = to its end, is unquoted.
"""

import re
from dataclasses import dataclass

_PART = r"""'[^']*'|"(?:[^"\\]|\\.)*"|\\."""
QUOTED = rf"""(?=['"])(?:{_PART})++"""
_WORD = re.compile(rf"""([^\s'"=]+=)?({QUOTED})(?=\s|\Z)|\S+""", re.DOTALL)


@dataclass(frozen=True)
class Word:
    value: str
    start: int
    end: int
    quoted: bool


def split_words(line: str) -> list[Word]:
    return [
        Word(
            (found[1] or "") + _unquote(found[2]) if found[2] else found[0], found.start(), found.end(), bool(found[2])
        )
        for found in _WORD.finditer(line)
    ]


def text_of(line: str, words: list[Word]) -> str:
    """A run of words as it was written, unless it is one quoted word."""
    if len(words) == 1 and line[words[0].start] in "'\"":
        return words[0].value
    return line[words[0].start : words[-1].end] if words else ""


def _unquote(quoted: str) -> str:
    def inside(part: re.Match[str]) -> str:
        if part[0][0] == "\\":
            return part[0][1]
        return part[0][1:-1] if part[0][0] == "'" else re.sub(r'\\([\\"$`])', r"\1", part[0][1:-1])

    return re.sub(_PART, inside, quoted, flags=re.DOTALL)
