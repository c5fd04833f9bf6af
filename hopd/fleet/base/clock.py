"""The time of day. The fleet is given a clock, so that tests can set it. Durations are measured by the event loop."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Annotated

from pydantic import PlainSerializer

Clock = Callable[[], float]
"""A function that returns the seconds since 1970, as `time.time` does."""


def iso_time(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


Moment = Annotated[float, PlainSerializer(iso_time)]
"""A time of day in a view, which JSON shows in ISO 8601."""

LONGEST_WAIT = 30
"""The most seconds to sleep at once when waiting for a time of day.

The event loop's timers stop while the host sleeps, so a longer wait is split up, and reads the clock again each time.
"""
