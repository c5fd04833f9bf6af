"""Durations as people type and read them."""

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_MAX_SECONDS = 3650 * 86400


def parse_duration(text: str) -> float:
    """Seconds from `90s`, `1h30m`, `2d` or a bare number. Raises ValueError."""
    rest = text.strip().lower()
    if rest.replace(".", "", 1).isdecimal():
        rest += "s"
    seconds, parts = 0.0, 0
    for unit, size in _UNITS.items():
        number, found, after = rest.partition(unit)
        if found and number.replace(".", "", 1).isdecimal():
            seconds, parts, rest = seconds + float(number) * size, parts + 1, after.lstrip()
    if rest or not parts or seconds > _MAX_SECONDS:
        raise ValueError(f"{text!r} is not a duration such as 90s, 10m, 1h30m or 2d")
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
