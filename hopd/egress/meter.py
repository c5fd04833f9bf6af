"""Counts the tokens in a model's reply as it passes, streamed or not."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from box_guest.agents.adapter import fields_of

_LONGEST_LINE = 32 * 1024 * 1024
_BYTES_PER_TOKEN = 4


class Tokens(NamedTuple):
    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0


def token_count(usage: dict[str, Any], name: str) -> int:
    value = usage.get(name)
    return value if isinstance(value, int) and 0 <= value < 2**40 else 0


class Meter:
    def __init__(self, read_usage: Callable[[dict[str, Any]], Tokens]) -> None:
        self._read_usage = read_usage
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
        counted = self._read_usage(self._usage) if self._usage else Tokens(request_size // _BYTES_PER_TOKEN)
        return counted if self._output_is_final else counted._replace(output=self._deltas // _BYTES_PER_TOKEN)
