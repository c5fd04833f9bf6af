"""Masks secrets in what the daemon keeps. It stops accidents, not an agent that encodes a value on purpose."""

import re
from collections.abc import Iterable
from typing import Any

import ahocorasick

from hopd.fleet.accounts.secret_forms import forms_to_mask

MASK_START = "[secret:"
_START_LENGTH = 12
_TAGS = ("type", "subtype", "role")
_KEYWORD = re.compile("[a-z_]{1,24}")


class Redactor:
    def __init__(self, secrets: Iterable[tuple[str, bytes]] = ()) -> None:
        masks = {form: mask(name) for name, value in secrets for form in forms_to_mask(value)}
        self.longest = max((len(form) for form in masks), default=0)
        # Long secrets have thousands of forms. One pass finds how any of them starts, and only that is then compared.
        self._starts = ahocorasick.Automaton()
        for form, shown in masks.items():
            start = form[:_START_LENGTH]
            if start not in self._starts:
                self._starts.add_word(start, (len(start), []))
            self._starts.get(start)[1].append((form, shown))
        self._starts.make_automaton()

    def text(self, text: str) -> str:
        """All matches are found before any is replaced, so values that overlap leave no part showing."""
        if not self.longest:
            return text
        spans = []
        end_of_last: dict[str, int] = {}
        for last_index, (length, candidates) in self._starts.iter(text):
            at = last_index + 1 - length
            for form, shown in candidates:
                if at >= end_of_last.get(form, 0) and text.startswith(form, at):
                    spans.append((at, -len(form), shown))
                    end_of_last[form] = at + len(form)
        pieces, done = [], 0
        for start, minus_length, shown in sorted(spans):
            if start >= done:
                pieces += [text[done:start], shown]
            done = max(done, start - minus_length)
        return "".join([*pieces, text[done:]]) if spans else text

    def value(self, value: Any) -> Any:
        """Decoded JSON with its strings masked, which no choice of escapes can get past."""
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
        """A secret that happens to be the word "text" must not take the structure out of every event."""
        return value if isinstance(value, str) and _KEYWORD.fullmatch(value) else self.value(value)


def mask(name: str) -> str:
    return f"{MASK_START}{name}]"
