"""Durations as people type and read them."""

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_NAMES = {"day": 86400, "hour": 3600, "minute": 60, "second": 1}
_WORDS = _NAMES | {"week": 7 * 86400, "wk": 7 * 86400, "hr": 3600, "min": 60, "sec": 1}
SPELLINGS = _UNITS | {"w": 7 * 86400} | _WORDS | {f"{word}s": size for word, size in _WORDS.items()}
"""Every accepted spelling of a unit, with the unit's length in seconds."""
_MAX_SECONDS = 3650 * 86400


def parse_duration(text: str) -> float:
    """Returns the seconds in `90s`, `1h30m`, `10min`, `2 weeks` or a bare number. Raises ValueError.

    Each unit must be smaller than the one before it.
    """
    rest = text.strip().lower()
    if _is_number(rest):
        rest += "s"
    seconds = 0.0
    previous_size = _MAX_SECONDS
    while rest:
        number, after_number = _split_leading(rest, "0123456789.")
        unit, after_unit = _split_leading(after_number.lstrip(), "abcdefghijklmnopqrstuvwxyz")
        size = SPELLINGS.get(unit)
        if size is None or size >= previous_size or not _is_number(number):
            break
        seconds += float(number) * size
        previous_size = size
        rest = after_unit.lstrip()
    nothing_was_read = previous_size == _MAX_SECONDS
    if rest or nothing_was_read or seconds > _MAX_SECONDS:
        raise ValueError(f"{text!r} is not a duration such as 90s, 10m, 1h30m, 2d or 1w")
    return seconds


def _is_number(text: str) -> bool:
    return text.replace(".", "", 1).isdecimal()


def _split_leading(text: str, characters: str) -> tuple[str, str]:
    """Returns the run of `characters` that `text` starts with, and the rest of `text`."""
    rest = text.lstrip(characters)
    return text[: len(text) - len(rest)], rest


def format_duration(seconds: float) -> str:
    """Formats a duration in its largest unit and the next one down: `45s`, `3m20s`, `2d4h`."""
    rest = max(0, round(seconds))
    parts: list[str] = []
    for unit, size in _UNITS.items():
        count, rest = divmod(rest, size)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2]) or "0s"


def duration_in_words(seconds: float) -> str:
    """Spells a duration out: `30 seconds`, `1 hour 30 minutes`."""
    parts = []
    for name, size in _NAMES.items():
        if size > 1:
            count, seconds = divmod(seconds, size)
        else:
            count = round(seconds, 3)
        if count:
            unit = name if count == 1 else f"{name}s"
            parts.append(f"{count:g} {unit}")
    return " ".join(parts) or "0 seconds"
