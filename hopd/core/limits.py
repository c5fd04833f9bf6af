"""Cheap checks that keep one sender from using up the daemon's time or memory."""

import re
import time

MAX_DEPTH = 64
MAX_PARTS = 1_000_000
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_NOT_A_BRACKET = bytes(set(range(256)) - set(b"[]{}"))


def has_too_many_parts(data: bytes) -> bool:
    """Returns whether the JSON has over MAX_PARTS values.

    This bounds memory, since empty lists decode to thirty times their size.
    """

    def count_parts(text: bytes) -> int:
        return text.count(b",") + text.count(b"[") + text.count(b"{")

    if len(data) <= MAX_PARTS or count_parts(data) <= MAX_PARTS:
        return False
    # Commas and brackets inside strings are not structure, so count again without the strings.
    without_strings, string_count = _STRING.subn(b"", data, MAX_PARTS)
    return string_count == MAX_PARTS or count_parts(without_strings) > MAX_PARTS


def json_excess(data: bytes) -> str:
    """Returns why the JSON is too costly to decode, or "" if it is not."""
    if has_too_many_parts(data):
        return f"its JSON has over {MAX_PARTS:,} parts"
    if data.count(b"[") + data.count(b"{") > MAX_DEPTH:
        brackets = _STRING.sub(b"", data, MAX_PARTS).translate(None, _NOT_A_BRACKET)
        depth = 0
        for bracket in brackets[: 2 * MAX_PARTS]:
            depth += 1 if bracket in b"[{" else -1
            if depth > MAX_DEPTH:
                return f"its JSON is nested over {MAX_DEPTH} deep"
    return ""


class TokenBucket:
    """A rate limit: it gains `rate` tokens a second, and holds at most `burst`."""

    def __init__(self, rate: float, burst: float) -> None:
        self._rate = rate
        self._burst = burst
        self._tokens = burst
        self._updated_at = time.monotonic()

    def spend(self, cost: float) -> float:
        """Takes `cost` tokens, going into debt if need be. Returns the seconds that the caller should now wait."""
        now = time.monotonic()
        gained = (now - self._updated_at) * self._rate
        self._tokens = min(self._burst, self._tokens + gained) - cost
        self._updated_at = now
        return max(0, -self._tokens / self._rate)

    @property
    def is_full(self) -> bool:
        """Whether the bucket has refilled completely. A full bucket behaves like a new one, so it can be dropped."""
        return self._tokens + (time.monotonic() - self._updated_at) * self._rate >= self._burst

    def allows(self) -> bool:
        """Takes one token if there is one, and returns whether there was."""
        wait = self.spend(1)
        if wait:
            self._tokens += 1  # A refusal costs nothing.
            return False
        return True
