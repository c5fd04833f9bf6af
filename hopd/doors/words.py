"""Splits what ssh delivers into words.

The client's shell has already taken the quotes that the user typed, so a quote that is left is usually text, as in
don't. Only a word that is quoted from end to end, or from its = to its end, is unquoted.
"""

import re
from dataclasses import dataclass

# One part of a quoted word: text in single quotes, text in double quotes, or an escaped character.
_PART = r"""'[^']*'|"(?:[^"\\]|\\.)*"|\\."""
QUOTED = rf"""(?=['"])(?:{_PART})++"""
_WORD = re.compile(rf"""([^\s'"=]+=)?({QUOTED})(?=\s|\Z)|\S+""", re.DOTALL)


@dataclass(frozen=True)
class Word:
    """A word without its quotes. It was written as `line[start:end]`."""

    value: str
    start: int
    end: int
    quoted: bool


def split_words(line: str) -> list[Word]:
    words = []
    for match in _WORD.finditer(line):
        name_and_equals, quoted = match.groups(default="")
        value = name_and_equals + _unquote(quoted) if quoted else match[0]
        words.append(Word(value, match.start(), match.end(), bool(quoted)))
    return words


def text_of(line: str, words: list[Word]) -> str:
    """Returns consecutive words as they were written in the line. A single quoted word loses its quotes."""
    if len(words) == 1 and line[words[0].start] in "'\"":
        return words[0].value
    return line[words[0].start : words[-1].end] if words else ""


def _unquote(quoted: str) -> str:
    def unquote_part(match: re.Match[str]) -> str:
        part = match[0]
        if part.startswith("\\"):
            return part[1]
        inside = part[1:-1]
        if part.startswith("'"):
            return inside
        return re.sub(r'\\([\\"$`])', r"\1", inside)

    return re.sub(_PART, unquote_part, quoted, flags=re.DOTALL)
