"""Reads a model's reply as it passes, streamed or not: what it says, and what it costs."""

import json
from contextlib import suppress
from dataclasses import replace

from box_guest.agents.adapter import fields_of, items_of
from hopd.egress.dialects.dialect import Charge, Dialect, Part, Tokens

_LONGEST_LINE = 32 * 1024 * 1024
_BYTES_PER_TOKEN = 4


class Meter:
    def __init__(self, dialect: Dialect) -> None:
        self.reply = dialect.new_reply()
        self.complete = False
        """Whether the whole body has been passed on to the box. The exchange sets this."""
        self._dialect = dialect
        self._held = bytearray()
        """The bytes that are not parsed yet: a stream's unfinished line, or all of a reply that is not streamed."""
        self._streamed = False
        self._usage: dict[str, object] = {}
        self._output_is_final = False
        self._delta_characters = 0

    def set_content_type(self, content_type: str) -> None:
        """Takes the reply's Content-Type header, which must be given before any of the body is fed.

        A reply of the type text/event-stream is read event by event. Any other is read as one JSON document.
        """
        media_type = content_type.partition(";")[0].strip().lower()
        self._streamed = media_type == "text/event-stream"

    def feed(self, data: bytes) -> None:
        self._held += data[: _LONGEST_LINE - len(self._held)]
        if self._streamed and b"\n" in data:
            *lines, self._held = self._held.split(b"\n")
            for line in lines:
                if line.startswith(b"data:"):
                    self._read_event(line[len(b"data:") :])

    def _read_event(self, text: bytearray) -> None:
        with suppress(ValueError, RecursionError):
            event = fields_of(json.loads(text))
            self.reply.feed(event)
            for holder in (event, *map(fields_of, items_of(event.get("choices")))):
                self._delta_characters += _characters_in(holder.get("delta"))
            message = fields_of(event.get("message") or event.get("response") or event)
            if usage := fields_of(message.get("usage")):
                usage = {"service_tier": message.get("service_tier")} | usage
                self._usage |= {key: value for key, value in usage.items() if value is not None}
                if event.get("type") != "message_start":
                    self._output_is_final = True

    def finish(self, request_size: int) -> tuple[list[Part], list[Charge]]:
        """Returns the reply's parts and its charges.

        A reply that was cut off before its count of tokens, or that counts none, is paid for all the same. So the count
        is estimated.
        """
        if not self._streamed:
            self._read_event(self._held)
        parts = self.reply.parts()
        if self.reply.refusal and not self.reply.has_begun:
            return [], []
        if self._dialect.is_a_search:
            return parts, [Charge(web_searches=1)]
        main, *extra = self._dialect.read_usage(self._usage, parts) if self._usage else [Charge()]
        is_uncounted = not any(main.tokens)
        if is_uncounted:
            main = replace(main, tokens=Tokens(input=request_size // _BYTES_PER_TOKEN))
        if is_uncounted or not self._output_is_final:
            estimated_output = self._delta_characters // _BYTES_PER_TOKEN
            main = replace(main, tokens=main.tokens._replace(output=estimated_output))
        return parts, [main, *extra]


def _characters_in(delta: object) -> int:
    if isinstance(delta, dict):
        return sum(len(str(value or "")) for value in delta.values())
    return len(str(delta or ""))
