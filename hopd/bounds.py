"""Cheap checks that keep one sender from using up the daemon's time or memory."""

import re
import time

MAX_DEPTH = 64
MAX_PARTS = 1_000_000
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_NOT_A_BRACKET = bytes(set(range(256)) - set(b"[]{}"))


def has_too_many_parts(data: bytes) -> bool:
    """Decoded, a list of empty lists takes thirty times its size. Most texts are too short to need counting."""

    def count(text: bytes) -> int:
        return text.count(b",") + text.count(b"[") + text.count(b"{")

    if len(data) <= MAX_PARTS or count(data) <= MAX_PARTS:
        return False
    outside, strings = _STRING.subn(b"", data, MAX_PARTS)
    return strings == MAX_PARTS or count(outside) > MAX_PARTS


def json_excess(data: bytes) -> str:
    """What makes it too costly to decode, if anything does."""
    if has_too_many_parts(data):
        return f"its JSON has over {MAX_PARTS:,} parts"
    if data.count(b"[") + data.count(b"{") > MAX_DEPTH:
        depth = 0
        for bracket in _STRING.sub(b"", data, MAX_PARTS).translate(None, _NOT_A_BRACKET)[: 2 * MAX_PARTS]:
            if (depth := depth + (1 if bracket in b"[{" else -1)) > MAX_DEPTH:
                return f"its JSON is nested over {MAX_DEPTH} deep"
    return ""


class Pace:
    """A token bucket."""

    def __init__(self, rate: float, burst: float) -> None:
        self._rate, self._burst = rate, burst
        self._left, self._moment = burst, time.monotonic()

    def spend(self, cost: float) -> float:
        """Returns how long the spender should now wait."""
        now = time.monotonic()
        self._left = min(self._burst, self._left + (now - self._moment) * self._rate) - cost
        self._moment = now
        return max(0, -self._left / self._rate)

    def allows(self) -> bool:
        """Spends one, unless there is none."""
        if self.spend(1):
            self._left += 1
            return False
        return True
