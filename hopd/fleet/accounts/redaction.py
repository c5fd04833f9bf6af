"""Masks secrets in what the daemon keeps. It stops accidents, not an agent that encodes a value on purpose."""

import re
from collections.abc import Iterable
from typing import Any

import ahocorasick

from hopd.fleet.accounts.secret_forms import forms_to_mask

MASK_START = "[secret:"
_START_LENGTH = 12
_TAGS = ("type", "subtype", "role")
"""The keys of a JSON event whose values give its structure."""
_KEYWORD = re.compile("[a-z_]{1,24}")


class Redactor:
    def __init__(self, secrets: Iterable[tuple[str, bytes]] = ()) -> None:
        masks = {form: mask(name) for name, value in secrets for form in forms_to_mask(value)}
        self.longest = max((len(form) for form in masks), default=0)
        """The length of the longest text that is masked, or 0 if there is nothing to mask."""
        # Long secrets have thousands of forms. The automaton finds the first characters of any form in one pass, and
        # only the forms that start with those characters are then compared in full.
        self._starts = ahocorasick.Automaton()
        for form, shown in masks.items():
            start = form[:_START_LENGTH]
            if start not in self._starts:
                self._starts.add_word(start, (len(start), []))
            _, candidates = self._starts.get(start)
            candidates.append((form, shown))
        self._starts.make_automaton()

    def text(self, text: str) -> str:
        """Returns the text with every secret masked.

        All matches are found before any is replaced, so values that overlap leave no part showing.
        """
        if not self.longest:
            return text
        spans = []
        end_of_last: dict[str, int] = {}
        for last_index, (length, candidates) in self._starts.iter(text):
            start = last_index + 1 - length
            for form, shown in candidates:
                if start >= end_of_last.get(form, 0) and text.startswith(form, start):
                    # The length is negated so that, of the matches at one position, the longest sorts first.
                    spans.append((start, -len(form), shown))
                    end_of_last[form] = start + len(form)
        if not spans:
            return text
        pieces = []
        handled_up_to = 0
        for start, minus_length, shown in sorted(spans):
            if start >= handled_up_to:
                pieces += [text[handled_up_to:start], shown]
            handled_up_to = max(handled_up_to, start - minus_length)
        pieces.append(text[handled_up_to:])
        return "".join(pieces)

    def value(self, value: Any) -> Any:
        """Returns decoded JSON with its strings masked. Since it is decoded, no choice of escapes can hide a secret."""
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, list):
            return [self.value(item) for item in value]
        if isinstance(value, dict):
            return {
                self._unless_keyword(key): self._unless_keyword(item) if key in _TAGS else self.value(item)
                for key, item in value.items()
            }
        return value

    def _unless_keyword(self, value: Any) -> Any:
        """Masks a key or a tag's value, unless it looks like a keyword.

        Otherwise a secret that happens to be the word "text" would take the structure out of every event.
        """
        return value if isinstance(value, str) and _KEYWORD.fullmatch(value) else self.value(value)


def mask(name: str) -> str:
    return f"{MASK_START}{name}]"
