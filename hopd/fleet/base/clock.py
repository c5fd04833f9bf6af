"""The time of day, which the fleet is handed so that tests can set it. Durations are measured by the event loop."""

from collections.abc import Callable

Clock = Callable[[], float]
"""Seconds since 1970, as `time.time` gives them."""
