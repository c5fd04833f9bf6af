"""Turns a run's raw output into transcript lines: cut at newlines, masked, and clipped to fit."""

import json
from collections.abc import Iterator
from typing import Any

from box_guest.agents.adapter import Event
from hopd.core.limits import has_too_many_parts
from hopd.fleet.accounts.redaction import Redactor
from hopd.link.results import load_json

LONGEST_LINE = 16 * 1024 * 1024
"""The daemon waits for no more than this of one line. The box holds twice as much for it."""
CLIP_MARK = "hopd_clipped"
_CLIPPED_LINES_PER_CAP = 16


class LineCutter:
    """Cuts a run's output into lines.

    Whole lines are masked, so where the link happens to split the output cannot matter.
    """

    def __init__(self, offset: int, mid_line: bool, longest: int = LONGEST_LINE) -> None:
        self.offset = offset
        """How much of the output has been handed on or skipped."""
        self.mid_line = mid_line
        """Whether the rest of a line that is too long is being skipped."""
        self._longest = longest
        self._held = bytearray()

    def feed(self, data: bytes) -> Iterator[tuple[bytes, bool]]:
        """Yields each line, and whether it is whole. Empty `data` means that the output has ended."""
        if not data and self._held:
            # The end of the output finishes the line that is held, although no newline has come.
            line_ends, rest = [b""], b""
            newline_size = 0
        else:
            *line_ends, rest = data.split(b"\n")
            newline_size = 1
        pieces = [(piece, True) for piece in line_ends]
        pieces.append((rest, False))
        for piece, ends_line in pieces:
            self._held += piece
            whole = len(self._held) <= self._longest
            if ends_line or self.mid_line or not whole:
                line = bytes(self._held[: self._longest])
                is_skipped = self.mid_line
                self.offset += len(self._held) + (newline_size if ends_line else 0)
                self.mid_line = not ends_line
                self._held.clear()
                if not is_skipped:
                    yield line, whole

    def feed_block(self, data: bytes, redactor: Redactor, cap: int) -> bytes | None:
        """Returns all the finished lines of plain text at once, masked.

        Returns None, and takes nothing of `data`, if it has to go through `feed` instead.
        """
        end = data.rfind(b"\n") + 1
        if self.mid_line or not end or len(self._held) + end >= min(cap, self._longest):
            return None
        block = bytes(self._held) + data[:end]
        taken = len(block)
        if redactor.longest:
            text = block.decode(errors="replace")
            masked = redactor.text(text)
            if masked != text:
                block = masked.encode()
                if len(block) >= cap:
                    return None
        self.offset += taken
        self._held[:] = data[end:]
        return block


def prepare_line(raw: bytes, whole: bool, redactor: Redactor, cap: int, events: bool = True) -> tuple[bytes, Event]:
    """Returns the line to store, with its newline, and the event in it, which is neither masked nor clipped."""
    text = raw.decode(errors="replace")
    try:
        may_be_an_event = events and whole and text.startswith("{") and not has_too_many_parts(raw)
        event = load_json(text) if may_be_an_event else None
        masked = redactor.value(event) if redactor.longest else event
    except (ValueError, RecursionError):
        event = masked = None
    if event is None:
        text = redactor.text(text)
        if not whole:  # The cut may have fallen inside a secret.
            text = text[: max(0, len(text) - redactor.longest)]
    elif masked != event or (redactor.text(text) != text and _has_repeated_keys(text)):
        text = _dump(masked)
    line = text.encode(errors="replace")
    if len(line) >= cap or not whole:
        line = _clip(text, masked, len(raw), cap // _CLIPPED_LINES_PER_CAP - 1)
    return line + b"\n", event or {}


def _has_repeated_keys(text: str) -> bool:
    """Returns whether an object in the JSON repeats a key.

    Decoding keeps only the last value of such a key, so an earlier one would go unmasked.
    """
    repeats: list[int] = []

    def count_repeats(pairs: list[tuple[str, Any]]) -> None:
        repeats.append(len(pairs) - len(dict(pairs)))

    json.loads(text, object_pairs_hook=count_repeats)
    return any(repeats)


def _clip(text: str, event: Event | None, size: int, room: int) -> bytes:
    """Returns a short form of a line that was `size` bytes long, to fit in `room` bytes.

    An event keeps its shape and has its strings shortened, so that it can still be read as what it was.
    """
    mark = {CLIP_MARK: {"bytes": size}}
    if event:
        for share in (4, 32, 256):
            line = _dump(_shorten(event, room // share) | mark).encode(errors="replace")
            if len(line) <= room:
                return line
    # One character may take twelve bytes once escaped.
    return json.dumps({"type": CLIP_MARK, "head": text[: max(0, room - 100) // 12], **mark}).encode()


def _shorten(value: Any, most: int, depth: int = 0) -> Any:
    if isinstance(value, str) and len(value) > max(most, 64):
        return value[: max(most, 64)] + "…"
    if isinstance(value, list | dict) and depth > 32:
        return None
    if isinstance(value, list):
        return [_shorten(item, most, depth + 1) for item in value[: max(8, most // 64)]]
    if isinstance(value, dict):
        return {key: _shorten(item, most, depth + 1) for key, item in value.items()}
    return value


def _dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
