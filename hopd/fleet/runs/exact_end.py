"""Keeps the end of a check's output with nothing masked.

That text is for the agent, whose box has seen the secrets' values anyway.
"""

MOST_LINES = 300
MOST_BYTES = 20_000


class ExactEnd:
    def __init__(self) -> None:
        self._end = b""
        self._offset = 0
        """The position of the next byte, counted from the start of the output."""

    def go_back_to(self, offset: int) -> None:
        """Forgets the output after `offset`, because a new link sends it again from where the transcript ends.

        For a new daemon `offset` lies ahead, and the output before it has been missed.
        """
        resent = max(0, self._offset - offset)
        self._end = self._end[: max(0, len(self._end) - resent)]
        self._offset = offset

    def add(self, data: bytes) -> None:
        self._end = (self._end + data[-MOST_BYTES:])[-MOST_BYTES:]
        self._offset += len(data)

    @property
    def text(self) -> str | None:
        """The last lines of the output, or None if this daemon missed some of them."""
        if len(self._end) < min(self._offset, MOST_BYTES):
            return None
        lines = self._end.decode(errors="replace").replace("\0", "").splitlines()
        return "\n".join(lines[-MOST_LINES:])
