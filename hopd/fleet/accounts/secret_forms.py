"""The ways in which a secret's value turns up in what programs print and write."""

import base64
import json
import math
import re
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import quote, quote_plus, unquote

SHORTEST = 4
"""The length of the shortest value that is masked. A shorter one would match all over ordinary text."""
_SHORTEST_PART = 8
_SHORTEST_ENCODED = 12
_BASE64_LINE = 76
_ORDINARY = re.compile(r"[A-Z]?[a-z]{1,12}|[A-Z]{1,12}|\d{1,6}|.{0,5}")
"""Matches what ordinary text may well hold: a word, a small number, or anything of up to five characters."""
_LOOKS_RANDOM = re.compile(r"(?=[^\d\s]*\d)[\w+/=-]{20,}")
"""Matches 20 or more of the characters that tokens are made of, with at least one digit among them."""
_PASSWORD_IN_A_URL = re.compile(r"://[^/:@\s]*:([^/\s]+)@")


def forms_to_mask(value: bytes) -> set[str]:
    """Returns the strings to mask for a secret: the whole value, its lines and its parts, each also escaped."""
    text = value.decode(errors="replace")
    # Tools number or indent the lines of what they show, so each line of a long value counts too.
    lines = {line for line in map(str.strip, text.splitlines()) if len(line) >= _SHORTEST_PART}
    parts = {part for part in _parts(text) if len(part) >= _SHORTEST_PART and not _ORDINARY.fullmatch(part)}
    wholes = {form for form in _wholes(text) if len(form) >= SHORTEST}
    return _with_escapes(wholes | lines | parts | _in_base64(value))


def forms_to_hold_back(value: bytes) -> set[str]:
    """Returns the strings that stop a push if the work contains one.

    There are fewer of these than are masked, because honest work may contain a word of a secret, or the first line of
    a key.
    """
    text = value.decode(errors="replace")
    words = {word for part in (text, *_parts(text)) for word in part.split()}
    parts = {*_passwords(text), *filter(_LOOKS_RANDOM.fullmatch, words)}
    forms = {form for form in _wholes(text) | parts if not _ORDINARY.fullmatch(form.strip())}
    return _with_escapes(forms | _in_base64(value))


def _in_base64(value: bytes) -> set[str]:
    """Returns what base64 makes of the value, as in a Kubernetes Secret or the `USER:TOKEN` of a registry's login.

    The encoding depends on how many bytes come before the value, so there is a form for each of the three cases. Each
    leaves out the characters at its ends that the neighbouring bytes have a part in.
    """
    value = value.strip()
    if len(value) < _SHORTEST_ENCODED:
        return set()
    forms = set()
    for before in range(3):
        encoded = base64.b64encode(bytes(before) + value).decode()
        first = math.ceil(before * 4 / 3)
        end = (before + len(value)) * 4 // 3
        forms.add(encoded[first:end])
    # The `base64` command breaks its lines.
    from_the_start = base64.b64encode(value).decode()[: len(value) * 4 // 3]
    forms.add("\n".join(textwrap.wrap(from_the_start, _BASE64_LINE)))
    return forms


def _as_json(text: str) -> object:
    """Returns the decoded text if it is a JSON object or list, and None otherwise."""
    with suppress(ValueError, RecursionError):
        if text.lstrip().startswith(("{", "[")):
            return json.loads(text)
    return None


def _wholes(text: str) -> set[str]:
    """Returns the forms of the whole value: as it is, stripped, and either written anew as JSON or quoted for a URL."""
    forms = {text, text.strip()}
    if document := _as_json(text):
        forms |= {
            json.dumps(document, separators=separators, ensure_ascii=ascii_only, sort_keys=is_sorted)
            for separators in ((",", ":"), (", ", ": "))
            for ascii_only in (True, False)
            for is_sorted in (True, False)
        }
    elif "\n" not in text.strip():
        line = text.strip()
        forms |= {quote(line), quote(line, safe=""), quote_plus(line)}
        forms.add(quote(line, safe="!*'()"))  # JavaScript leaves these characters unquoted too.
    return forms


def _parts(text: str) -> Iterator[str]:
    """Yields the password of each URL in the text, and each string value if the text is a JSON document."""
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
    """Returns the forms, together with how each looks inside a JSON string, and inside JSON within a JSON string."""
    for _depth in range(2):
        escaped = {json.dumps(form, ensure_ascii=ascii_only)[1:-1] for form in forms for ascii_only in (True, False)}
        forms = forms | escaped | {form.replace("/", "\\/") for form in escaped}
    return forms
