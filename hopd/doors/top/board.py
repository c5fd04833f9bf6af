"""The list that `top` shows: the digest's sections, with one row for each box, and the row that is chosen."""

from dataclasses import dataclass, field

from prompt_toolkit.formatted_text import StyleAndTextTuples
from rich.cells import set_cell_size

from box_guest.protocol.durations import format_duration
from box_guest.protocol.text import line
from hopd.api.batches import DigestEntry
from hopd.doors import narration
from hopd.fleet.runs.failure_lines import without_colour
from hopd.fleet.views.digest import SECTIONS, Brief

_ORDER = ("needs_you", "working", "ready", "changes_requested", "failed", "stopped", "unchanged", "others")
_TITLES = SECTIONS | {"others": "Other boxes"}
_WIDEST_NAME = 24
_COLOURS = {"needs_you": "ansiyellow", "working": "ansicyan", "ready": "ansigreen", "failed": "ansired"}


@dataclass(frozen=True)
class Row:
    section: str
    entry: DigestEntry | None
    """The row's box, or None for the heading of the section."""


@dataclass
class Board:
    brief: Brief = field(default_factory=lambda: Brief(since=0))
    rows: list[Row] = field(default_factory=list)
    doing: dict[str, str] = field(default_factory=dict)
    """What each busy box that is in view is doing, by its id."""
    seconds: dict[str, float | None] = field(default_factory=dict)
    """How long each of those has been at work."""
    _place: int = 0
    _top: int = 0

    @property
    def chosen(self) -> DigestEntry | None:
        return self.rows[self._place].entry if self.rows else None

    def replace(self, brief: Brief) -> None:
        """Takes a newer digest. The choice stays with its box, so that no key acts on one that has moved under it."""
        chosen = self.chosen
        self.brief = brief
        self.seconds = {}
        self.rows = []
        for section in _ORDER:
            if entries := getattr(brief, section):
                self.rows += [Row(section, None), *(Row(section, entry) for entry in entries)]
        places = {row.entry.id: place for place, row in enumerate(self.rows) if row.entry}
        self._place = places.get(chosen.id, self._place) if chosen else 0
        self.move(0)

    def move(self, distance: int) -> None:
        """Moves the choice, and passes over a heading."""
        place = max(1, min(self._place + distance, len(self.rows) - 1))
        if self.rows and self.rows[place].entry is None:
            place += -1 if distance < 0 else 1
        self._place = place if self.rows else 0

    def in_view(self, height: int) -> list[Row]:
        """Scrolls as little as it takes to have the chosen row in view, and returns the rows that then are."""
        self._top = min(self._top, self._place - 1, len(self.rows) - height)
        self._top = max(self._top, self._place - height + 1, 0)
        return self.rows[self._top : self._top + height]

    def summary(self) -> str:
        counts = self.brief.counts
        words = {"needs_you": "need you", "working": "at work", "ready": "ready", "failed": "failed"}
        cost = narration.cost(self.brief.cost_usd, []) or "$0"
        cost += " and more" if self.brief.unpriced_models else ""
        return " · ".join([*(f"{counts.get(name, 0):,} {text}" for name, text in words.items()), f"{cost} in 24h"])

    def draw(self, height: int, width: int) -> StyleAndTextTuples:
        if not self.rows:
            return [("", "Nothing has run in the last 24 hours. Hand out a task with: delegate --agent TEXT")]
        rows = self.in_view(height)
        name_width = min(_WIDEST_NAME, max((len(row.entry.name) for row in rows if row.entry), default=0))
        drawn: StyleAndTextTuples = []
        for row in rows:
            if row.entry is None:
                drawn.append((f"bold {_COLOURS.get(row.section, '')}", self._heading(row.section)))
            else:
                is_chosen = row.entry is self.chosen
                text = f"{'>' if is_chosen else ' '} {self._row(row.section, row.entry, name_width)}"
                drawn.append(("reverse" if is_chosen else "", set_cell_size(text, width - 1)))
            drawn.append(("", "\n"))
        return drawn[:-1]

    def _heading(self, section: str) -> str:
        count = self.brief.counts[section]
        shown = len(getattr(self.brief, section))
        return f"{_TITLES[section]} ({count:,})" + (f", of which the latest {shown}" if shown < count else "")

    def _row(self, section: str, entry: DigestEntry, name_width: int) -> str:
        seconds = self.seconds.get(entry.id, entry.seconds)
        took = "" if seconds is None else format_duration(seconds)
        cost = "?" if entry.cost_usd is None and entry.log else narration.cost(entry.cost_usd, [])
        about = " ".join(without_colour(self._about(section, entry)[:1000]).split())
        return f"{line(entry.name, name_width):{name_width}} {took:>6} {cost:>7}  {line(about)}"

    def _about(self, section: str, entry: DigestEntry) -> str:
        if section == "working" and entry.id in self.doing:
            return self.doing[entry.id]
        if section == "failed" and entry.failure_lines:
            return entry.failure_lines[0]
        if section in ("ready", "changes_requested"):
            verdict = "not checked" if entry.check == "not checked" else f"check {entry.check}"
            return f"{verdict} · {entry.result or entry.task or ''}"
        return entry.message or entry.result or entry.task or entry.state
