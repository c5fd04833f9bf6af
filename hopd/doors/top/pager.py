"""A text that fills `top`'s screen, and can be scrolled."""

from dataclasses import dataclass, field

from prompt_toolkit.formatted_text import StyleAndTextTuples
from rich.cells import chop_cells

_LONGEST_LINE = 5000
_COLOURS_OF_A_DIFF = {"+": "ansigreen", "-": "ansired", "@": "ansicyan", "d": "bold"}


@dataclass
class Pager:
    title: str
    is_a_diff: bool = False
    follows: bool = False
    """Whether the end of the text is kept in view as it grows. Scrolling up ends that, and down again resumes it."""
    _lines: list[str] = field(default_factory=list)
    _wrapped: list[tuple[str, str]] = field(default_factory=list)
    _wrapped_at: int = 0
    _top: int = 0
    _last_top: int = 0

    def show(self, escaped_text: str) -> None:
        self._lines = escaped_text.rstrip("\n").split("\n")
        self._wrapped_at = 0

    def scroll(self, distance: int) -> None:
        self._top = max(0, min(self._top + distance, self._last_top))
        self.follows = self._top == self._last_top

    def draw(self, height: int, width: int) -> StyleAndTextTuples:
        if self._wrapped_at != width:
            self._wrapped = [row for line in self._lines for row in self._rows_of(line, max(2, width - 1))]
            self._wrapped_at = width
        self._last_top = max(0, len(self._wrapped) - height)
        self._top = self._last_top if self.follows else min(self._top, self._last_top)
        return [(style, f"{text}\n") for style, text in self._wrapped[self._top : self._top + height]]

    def _rows_of(self, line: str, width: int) -> list[tuple[str, str]]:
        style = _COLOURS_OF_A_DIFF.get(line[:1], "") if self.is_a_diff else ""
        shown = line[:_LONGEST_LINE].expandtabs(4) + ("…" if len(line) > _LONGEST_LINE else "")
        return [(style, part) for part in chop_cells(shown, width) or [""]]
