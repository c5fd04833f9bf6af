"""Counts the tokens in a model's reply as it passes, for Anthropic's API and OpenAI's, streamed or not."""

import json
from contextlib import suppress
from typing import NamedTuple

from box_guest.agents.adapter import fields_of

_LONGEST_LINE = 32 * 1024 * 1024
_BYTES_PER_TOKEN = 4


class Tokens(NamedTuple):
    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0


class Meter:
    def __init__(self) -> None:
        self.complete = False
        self._held = bytearray()
        self._streamed: bool | None = None
        self._usage: dict[str, object] = {}
        self._output_is_final = False
        self._deltas = 0

    def feed(self, data: bytes) -> None:
        self._held += data[: _LONGEST_LINE - len(self._held)]
        if self._streamed is None and self._held.strip():
            self._streamed = not self._held.lstrip().startswith(b"{")
        if self._streamed and b"\n" in data:
            *lines, self._held = self._held.split(b"\n")
            for line in lines:
                if line.startswith(b"data:"):
                    self._read(line[5:])

    def _read(self, text: bytearray) -> None:
        with suppress(ValueError, RecursionError):
            event = fields_of(json.loads(text))
            delta = event.get("delta")
            self._deltas += (
                sum(map(len, map(str, delta.values()))) if isinstance(delta, dict) else len(str(delta or ""))
            )
            usage = fields_of(fields_of(event.get("message") or event.get("response") or event).get("usage"))
            self._usage |= {key: value for key, value in usage.items() if value is not None}
            self._output_is_final |= bool(usage) and event.get("type") != "message_start"

    def tokens(self, request_size: int) -> Tokens:
        """A reply that was cut off before its count is paid for all the same, so it is estimated."""
        if not self._streamed:
            self._read(self._held)

        def count(fields: dict[str, object], key: str) -> int:
            value = fields.get(key)
            return value if isinstance(value, int) and 0 <= value < 2**40 else 0

        usage = self._usage
        cached_within = count(fields_of(usage.get("input_tokens_details")), "cached_tokens")
        return Tokens(
            max(0, count(usage, "input_tokens") - cached_within) if usage else request_size // _BYTES_PER_TOKEN,
            count(usage, "output_tokens") if self._output_is_final else self._deltas // _BYTES_PER_TOKEN,
            count(usage, "cache_read_input_tokens") + cached_within,
            count(usage, "cache_creation_input_tokens"),
        )
