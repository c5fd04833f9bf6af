"""Cheap checks that keep one sender from using up the daemon's time or memory."""

import re
import time

MAX_DEPTH = 64
MAX_PARTS = 1_000_000
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_NOT_A_BRACKET = bytes(set(range(256)) - set(b"[]{}"))


def has_too_many_parts(data: bytes) -> bool:
    """Whether the JSON has over MAX_PARTS values. This bounds memory: empty lists decode to thirty times their size."""

    def count(text: bytes) -> int:
        return text.count(b",") + text.count(b"[") + text.count(b"{")

    if len(data) <= MAX_PARTS or count(data) <= MAX_PARTS:
        return False
    outside, strings = _STRING.subn(b"", data, MAX_PARTS)
    return strings == MAX_PARTS or count(outside) > MAX_PARTS


def json_excess(data: bytes) -> str:
    """Why the JSON is too costly to decode, or "" if it is not."""
    if has_too_many_parts(data):
        return f"its JSON has over {MAX_PARTS:,} parts"
    if data.count(b"[") + data.count(b"{") > MAX_DEPTH:
        depth = 0
        for bracket in _STRING.sub(b"", data, MAX_PARTS).translate(None, _NOT_A_BRACKET)[: 2 * MAX_PARTS]:
            if (depth := depth + (1 if bracket in b"[{" else -1)) > MAX_DEPTH:
                return f"its JSON is nested over {MAX_DEPTH} deep"
    return ""


class TokenBucket:
    """A rate limit: it gains `rate` tokens a second, and holds at most `burst`."""

    def __init__(self, rate: float, burst: float) -> None:
        self._rate, self._burst = rate, burst
        self._tokens, self._updated_at = burst, time.monotonic()

    def spend(self, cost: float) -> float:
        """Takes `cost` tokens, going into debt if need be. Returns the seconds that the caller should now wait."""
        now = time.monotonic()
        self._tokens = min(self._burst, self._tokens + (now - self._updated_at) * self._rate) - cost
        self._updated_at = now
        return max(0, -self._tokens / self._rate)

    @property
    def is_full(self) -> bool:
        """If so it is as good as a new one."""
        return self._tokens + (time.monotonic() - self._updated_at) * self._rate >= self._burst

    def allows(self) -> bool:
        """Takes one token if there is one, and returns whether there was."""
        if self.spend(1):
            self._tokens += 1
            return False
        return True
