"""The time of day. The fleet is given a clock, so that tests can set it. Durations are measured by the event loop."""

from collections.abc import Callable

Clock = Callable[[], float]
"""A function that returns the seconds since 1970, as `time.time` does."""


LONGEST_WAIT = 30
"""The most seconds to sleep at once when waiting for a time of day.

The event loop's timers stop while the host sleeps, so a longer wait is split up, and reads the clock again each time.
"""
