"""Durations as people type and read them."""

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_NAMES = {"day": 86400, "hour": 3600, "minute": 60, "second": 1}
_WORDS = _NAMES | {"week": 7 * 86400, "wk": 7 * 86400, "hr": 3600, "min": 60, "sec": 1}
SPELLINGS = _UNITS | {"w": 7 * 86400} | _WORDS | {f"{word}s": size for word, size in _WORDS.items()}
_MAX_SECONDS = 3650 * 86400


def parse_duration(text: str) -> float:
    """Seconds from `90s`, `1h30m`, `10min`, `2 weeks` or a bare number. Raises ValueError."""
    rest = text.strip().lower()
    if rest.replace(".", "", 1).isdecimal():
        rest += "s"
    seconds, previous = 0.0, _MAX_SECONDS
    while rest:
        after_number = rest.lstrip("0123456789.")
        number, after_number = rest[: len(rest) - len(after_number)], after_number.lstrip()
        after_unit = after_number.lstrip("abcdefghijklmnopqrstuvwxyz")
        size = SPELLINGS.get(after_number[: len(after_number) - len(after_unit)], previous)
        if size >= previous or not number.replace(".", "", 1).isdecimal():
            break
        seconds, previous, rest = seconds + float(number) * size, size, after_unit.lstrip()
    if rest or previous == _MAX_SECONDS or seconds > _MAX_SECONDS:
        raise ValueError(f"{text!r} is not a duration such as 90s, 10m, 1h30m, 2d or 1w")
    return seconds


def format_duration(seconds: float) -> str:
    """The two largest units: `45s`, `3m20s`, `2d4h`."""
    rest = max(0, round(seconds))
    parts: list[str] = []
    for unit, size in _UNITS.items():
        count, rest = divmod(rest, size)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2]) or "0s"


def duration_in_words(seconds: float) -> str:
    """`30 seconds`, `1 hour 30 minutes`."""
    parts = []
    for name, size in _NAMES.items():
        count, seconds = divmod(seconds, size) if size > 1 else (round(seconds, 3), 0)
        if count:
            parts.append(f"{count:g} {name}{'s' * (count != 1)}")
    return " ".join(parts) or "0 seconds"
