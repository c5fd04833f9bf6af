"""Lengths of time, as a user writes them for an option."""

from box_guest.protocol.durations import parse_duration
from hopd.core.errors import OptionError


def is_never(text: str | None) -> bool:
    return (text or "").strip().lower() == "never"


def seconds(text: str | None, option: str) -> float | None:
    """Returns the duration in seconds, or None if `text` is None or "never". Errors name `option`."""
    if text is None or is_never(text):
        return None
    try:
        length = parse_duration(text)
    except ValueError as error:
        raise OptionError(option, f"is wrong: {error}", "correct it") from None
    if length == 0:
        raise OptionError(option, "cannot be 0", "give a duration, or leave it out")
    return length
