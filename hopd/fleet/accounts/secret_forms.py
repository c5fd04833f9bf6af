"""The ways in which a secret's value turns up in what programs print and write."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import quote, quote_plus, unquote

SHORTEST = 4
"""A shorter value would match all over ordinary text."""
_SHORTEST_PART = 8
_ORDINARY = re.compile(r"[A-Z]?[a-z]{1,12}|[A-Z]{1,12}|\d{1,6}|.{0,5}")
_LOOKS_RANDOM = re.compile(r"(?=[^\d\s]*\d)[\w+/=-]{20,}")
_PASSWORD_IN_A_URL = re.compile(r"://[^/:@\s]*:([^/\s]+)@")


def forms_to_mask(value: bytes) -> set[str]:
    text = value.decode(errors="replace")
    # Tools number or indent the lines of what they show, so each line of a long value counts too.
    lines = {line for line in map(str.strip, text.splitlines()) if len(line) >= _SHORTEST_PART}
    parts = {part for part in _parts(text) if len(part) >= _SHORTEST_PART and not _ORDINARY.fullmatch(part)}
    return _with_escapes({form for form in _wholes(text) if len(form) >= SHORTEST} | lines | parts)


def forms_to_hold_back(value: bytes) -> set[str]:
    """Fewer than are masked, since a hit stops a push. Honest work may have a word, or the first line of a key."""
    text = value.decode(errors="replace")
    words = {word for part in (text, *_parts(text)) for word in part.split()}
    parts = {*_passwords(text), *filter(_LOOKS_RANDOM.fullmatch, words)}
    return _with_escapes({form for form in _wholes(text) | parts if not _ORDINARY.fullmatch(form.strip())})


def _as_json(text: str) -> object:
    """None unless it is an object or a list."""
    with suppress(ValueError, RecursionError):
        if text.lstrip().startswith(("{", "[")):
            return json.loads(text)
    return None


def _wholes(text: str) -> set[str]:
    forms = {text, text.strip()}
    if document := _as_json(text):
        forms |= {
            json.dumps(document, separators=separators, ensure_ascii=ascii_only, sort_keys=is_sorted)
            for separators in ((",", ":"), (", ", ": "))
            for ascii_only in (True, False)
            for is_sorted in (True, False)
        }
    elif "\n" not in text.strip():
        quoted = {quote(text.strip()), quote(text.strip(), safe=""), quote_plus(text.strip())}
        # JavaScript leaves more as it is.
        forms |= quoted | {quote(text.strip(), safe="!*'()")}
    return forms


def _parts(text: str) -> Iterator[str]:
    """The strings of a JSON document, and the password of a URL."""
    yield from _passwords(text)
    unread = [_as_json(text)]
    while unread:
        match unread.pop():
            case str(string):
                yield string
            case dict(fields):
                unread += fields.values()
            case list(items):
                unread += items


def _passwords(text: str) -> Iterator[str]:
    for password in _PASSWORD_IN_A_URL.findall(text):
        yield from (password, unquote(password))


def _with_escapes(forms: set[str]) -> set[str]:
    for _depth in range(2):
        escaped = {json.dumps(form, ensure_ascii=ascii_only)[1:-1] for form in forms for ascii_only in (True, False)}
        forms = forms | escaped | {form.replace("/", "\\/") for form in escaped}
    return forms
