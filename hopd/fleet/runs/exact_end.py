"""The end of a check's output with nothing masked. It is for the agent, whose box has seen those values anyway."""

MOST_LINES, MOST_BYTES = 300, 20_000


class ExactEnd:
    def __init__(self) -> None:
        self._end = b""
        self._offset = 0
        """In all the output, of the byte that comes next."""

    def go_back_to(self, offset: int) -> None:
        """A new link gives the output again from where the transcript ends. A new daemon has missed its start."""
        self._end = self._end[: max(0, len(self._end) - max(0, self._offset - offset))]
        self._offset = offset

    def add(self, data: bytes) -> None:
        self._end = (self._end + data[-MOST_BYTES:])[-MOST_BYTES:]
        self._offset += len(data)

    @property
    def text(self) -> str | None:
        """None if some of it was missed."""
        if len(self._end) < min(self._offset, MOST_BYTES):
            return None
        return "\n".join(self._end.decode(errors="replace").replace("\0", "").splitlines()[-MOST_LINES:])
