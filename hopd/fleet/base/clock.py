"""The time of day, which the fleet is handed so that tests can set it. Durations are measured by the event loop."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Annotated

from pydantic import PlainSerializer

Clock = Callable[[], float]
"""Seconds since 1970, as `time.time` gives them."""


def iso_time(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


Moment = Annotated[float, PlainSerializer(iso_time)]
"""A time of day in a view, which JSON shows in ISO 8601."""

LONGEST_WAIT = 30
"""The event loop's timers stop while the host sleeps, so a wait for a time of day is taken in pieces this long."""
