"""When a schedule or a daily digest is due."""

import re
from dataclasses import dataclass
from datetime import datetime, time, timedelta
from zoneinfo import ZoneInfo

from box_guest.protocol.durations import duration_in_words
from hopd.core.errors import UsageError
from hopd.fleet.base.durations import seconds
from hopd.fleet.base.time_zones import zone_named
from hopd.store.records import Timing

_DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_NAMED_DAYS = {"weekdays": "mon-fri", "weekends": "sat-sun", "daily": "mon-sun"}


def parse_timing(every: str | None, at: str | None, days: str | None, tz: str | None) -> Timing:
    """Checks the values of --every, --at, --days and --tz, and returns the timing that they describe."""
    has_every_or_at_but_not_both = (every is None) != (at is None)
    if not has_every_or_at_but_not_both or (every and days is not None):
        raise UsageError("a schedule has --every D, or --at HH:MM with perhaps --days", "give one of them")
    if every is not None and _could_mean_months(every):
        raise UsageError(f"--every {every} could mean months or minutes", "write min for minutes, or a number of days")
    period = seconds(every, "--every")
    if every is not None and (period is None or period < 1):
        raise UsageError("--every is a second or more", "correct it")
    return Timing(
        every=period,
        at=None if at is None else _clock_time(at),
        days=_weekdays("daily" if days is None else days),
        tz=zone_named(tz) if tz else tz,
    )


def daily_at(at: str, tz: str | None, option: str) -> Timing:
    """Returns the timing for the same time every day. An error about `at` names `option`."""
    return Timing(every=None, at=_clock_time(at, option), days=_weekdays("daily"), tz=zone_named(tz) if tz else tz)


def _could_mean_months(duration: str) -> bool:
    """Returns whether the duration ends in a capital M, and has no hours to show that the M means minutes."""
    return bool(re.search(r"\d\s*M\s*\Z", duration)) and not re.search("[hH]", duration)


def _clock_time(text: str, option: str = "--at") -> str:
    """Checks a time of day, and returns it as HH:MM."""
    match = re.fullmatch(r"([01]?\d|2[0-3]):([0-5]\d)", text.strip(), re.ASCII)
    if not match:
        raise UsageError(
            f"{option} {text[:20]!r} is not a time of day", "write it on the 24-hour clock, as in 02:00 or 22:30"
        )
    hour, minute = match.groups()
    return f"{int(hour):02}:{minute}"


def _weekdays(text: str) -> list[int]:
    """Returns the days in a list such as "mon-wed,sat", with Monday as 0. A span may wrap around, as fri-mon does."""

    def number(word: str) -> int:
        for index, day in enumerate(_DAYS):
            if len(word) >= 3 and day.startswith(word):
                return index
        raise UsageError(f"--days has no day {word[:20]!r}", "write them as mon-fri, or sat,sun")

    days: set[int] = set()
    for span in text.lower().replace(" ", "").split(","):
        first, dash, last = _NAMED_DAYS.get(span, span).partition("-")
        start = number(first)
        end = number(last) if dash else start
        length = (end - start) % 7 + 1
        days |= {(start + step) % 7 for step in range(length)}
    return sorted(days)


@dataclass(frozen=True)
class Timetable:
    _timing: Timing

    def local(self, moment: float) -> datetime:
        """Returns the moment as a date and time in the timetable's time zone, or in the host's if it has none."""
        return datetime.fromtimestamp(moment, ZoneInfo(self._timing.tz) if self._timing.tz else None)

    def next_after(self, now: float, last_due: float) -> float:
        """Returns the first due time after `now`. The periods of --every are counted from `last_due`.

        When the clocks change, a time that they skip is due an hour later, and a time that they repeat is due only
        the first time.
        """
        if period := self._timing.every:
            periods_passed = (now - last_due) // period
            return last_due + period * (periods_passed + 1)
        today = self.local(now)
        time_of_day = time.fromisoformat(self._timing.at or "")
        coming_days = (today.date() + timedelta(days=ahead) for ahead in range(9))
        due_days = (day for day in coming_days if day.weekday() in self._timing.days)
        moments = (datetime.combine(day, time_of_day, today.tzinfo).timestamp() for day in due_days)
        return next(moment for moment in moments if moment > now)

    def __str__(self) -> str:
        timing = self._timing
        if timing.every:
            return f"every {duration_in_words(timing.every)}"
        days = "daily" if len(timing.days) == len(_DAYS) else ",".join(_DAYS[day][:3] for day in timing.days)
        return f"at {timing.at} {days}, {timing.tz or 'host time'}"
