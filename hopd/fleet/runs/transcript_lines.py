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
    """Whole lines are masked, so where the link happens to split the output cannot matter."""

    def __init__(self, offset: int, mid_line: bool, longest: int = LONGEST_LINE) -> None:
        self.offset = offset
        """How much of the output has been handed on or skipped."""
        self.mid_line = mid_line
        """The rest of an endless line is being skipped."""
        self._longest = longest
        self._held = bytearray()

    def feed(self, data: bytes) -> Iterator[tuple[bytes, bool]]:
        """Yields each line, and whether it is whole. No bytes mean the end."""
        *ended, rest = data.split(b"\n") if data or not self._held else (b"", b"")
        for piece, newline in (*((piece, True) for piece in ended), (rest, False)):
            self._held += piece
            whole = len(self._held) <= self._longest
            if newline or self.mid_line or not whole:
                line, skipped = bytes(self._held[: self._longest]), self.mid_line
                self.offset += len(self._held) + (newline and bool(data))
                self.mid_line = not newline
                self._held.clear()
                if not skipped:
                    yield line, whole

    def feed_block(self, data: bytes, redactor: Redactor, cap: int) -> bytes | None:
        """For plain text: all the finished lines at once, masked. None if they need `feed`, and nothing is taken."""
        end = data.rfind(b"\n") + 1
        if self.mid_line or not end or len(self._held) + end >= min(cap, self._longest):
            return None
        block = bytes(self._held) + data[:end]
        if redactor.longest and (masked := redactor.text(text := block.decode(errors="replace"))) != text:
            if len(masked.encode()) >= cap:
                return None
            taken, block = len(block), masked.encode()
        else:
            taken = len(block)
        self.offset += taken
        self._held[:] = data[end:]
        return block


def prepare_line(raw: bytes, whole: bool, redactor: Redactor, cap: int, events: bool = True) -> tuple[bytes, Event]:
    """The line to store, with its newline, and the event in it, which is neither masked nor clipped."""
    text = raw.decode(errors="replace")
    try:
        event = load_json(text) if events and whole and text.startswith("{") and not has_too_many_parts(raw) else None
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
    """Decoding keeps only the last, so an earlier one would go unmasked."""
    sizes: list[int] = []
    json.loads(text, object_pairs_hook=lambda pairs: sizes.append(len(pairs) - len(dict(pairs))))
    return any(sizes)


def _clip(text: str, event: Event | None, size: int, room: int) -> bytes:
    """Keeps an event's shape and shortens its strings, so that it can still be read as what it was."""
    mark = {CLIP_MARK: {"bytes": size}}
    for share in (4, 32, 256) if event else ():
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
