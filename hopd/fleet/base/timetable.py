"""When a schedule or a daily digest is due."""

import re
from dataclasses import dataclass
from datetime import datetime, time, timedelta
from zoneinfo import ZoneInfo, available_timezones

from box_guest.protocol.durations import duration_in_words
from hopd.core.errors import UsageError, suggest
from hopd.fleet.base.durations import seconds
from hopd.store.records import Timing

_DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_NAMED_DAYS = {"weekdays": "mon-fri", "weekends": "sat-sun", "daily": "mon-sun"}


def parse_timing(every: str | None, at: str | None, days: str | None, tz: str | None) -> Timing:
    if (every is None) == (at is None) or (every and days is not None):
        raise UsageError("a schedule has --every D, or --at HH:MM with perhaps --days", "give one of them")
    if every is not None and re.search(r"\d\s*M\s*\Z", every) and not re.search("[hH]", every):
        raise UsageError(f"--every {every} could mean months or minutes", "write min for minutes, or a number of days")
    period = seconds(every, "--every")
    if every is not None and (period is None or period < 1):
        raise UsageError("--every is a second or more", "correct it")
    return Timing(
        every=period, at=at and _clock_time(at), days=_weekdays("daily" if days is None else days), tz=tz and _zone(tz)
    )


def daily_at(at: str, tz: str | None, option: str) -> Timing:
    return Timing(every=None, at=_clock_time(at, option), days=_weekdays("daily"), tz=tz and _zone(tz))


def _clock_time(text: str, option: str = "--at") -> str:
    if not (found := re.fullmatch(r"([01]?\d|2[0-3]):([0-5]\d)", text.strip(), re.ASCII)):
        raise UsageError(
            f"{option} {text[:20]!r} is not a time of day", "write it on the 24-hour clock, as in 02:00 or 22:30"
        )
    return f"{int(found[1]):02}:{found[2]}"


def _weekdays(text: str) -> list[int]:
    def number(word: str) -> int:
        for index, day in enumerate(_DAYS):
            if len(word) >= 3 and day.startswith(word):
                return index
        raise UsageError(f"--days has no day {word[:20]!r}", "write them as mon-fri, or sat,sun")

    found: set[int] = set()
    for span in text.lower().replace(" ", "").split(","):
        first, dash, last = _NAMED_DAYS.get(span, span).partition("-")
        start, end = number(first), number(last if dash else first)
        found |= {(start + step) % 7 for step in range((end - start) % 7 + 1)}
    return sorted(found)


def _zone(name: str) -> str:
    known = {it.lower(): it for it in available_timezones()}
    if name.lower() not in known:
        raise UsageError(
            f"there is no time zone {name[:60]!r}", suggest(name, known.values(), "name one such as Europe/Berlin")
        )
    return known[name.lower()]


@dataclass(frozen=True)
class Timetable:
    _timing: Timing

    def local(self, moment: float) -> datetime:
        """In its zone, or else in the host's."""
        return datetime.fromtimestamp(moment, ZoneInfo(self._timing.tz) if self._timing.tz else None)

    def next_after(self, now: float, last_due: float) -> float:
        """A time that the clocks skip is taken an hour on, and one that they repeat is taken the first time."""
        if every := self._timing.every:
            return last_due + every * ((now - last_due) // every + 1)
        today = self.local(now)
        days = (today.date() + timedelta(days=ahead) for ahead in range(9))
        at = time.fromisoformat(self._timing.at or "")
        moments = (
            datetime.combine(day, at, today.tzinfo).timestamp() for day in days if day.weekday() in self._timing.days
        )
        return next(moment for moment in moments if moment > now)

    def __str__(self) -> str:
        it = self._timing
        if it.every:
            return f"every {duration_in_words(it.every)}"
        days = "daily" if len(it.days) == len(_DAYS) else ",".join(_DAYS[day][:3] for day in it.days)
        return f"at {it.at} {days}, {it.tz or 'host time'}"
