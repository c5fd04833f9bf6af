"""Finds the time zone that a user names, or says which one they may have meant."""

import re
from zoneinfo import available_timezones

from hopd.core.errors import UsageError, suggest

_NAME_A_PLACE = "name one such as Europe/Berlin"
_OFFSET = re.compile(r"(?:gmt|utc|z)?\s*([+-])(\d{1,2}):?(\d\d)?")
_PLACES_BY_ABBREVIATION = {
    "pt pst pdt": "America/Los_Angeles",
    "mt mdt": "America/Denver",
    "ct cdt": "America/Chicago",
    "cst": "America/Chicago or Asia/Shanghai",
    "et edt": "America/New_York",
    "bst": "Europe/London",
    "cest mez mesz": "Europe/Berlin",
    "eest": "Europe/Athens",
    "ist": "Asia/Kolkata, Asia/Jerusalem or Europe/Dublin",
    "jst": "Asia/Tokyo",
    "aest aedt": "Australia/Sydney",
}
_LONGEST_ABBREVIATION = 5


def zone_named(name: str) -> str:
    """Returns the proper spelling of a time zone's name, which may be given in any letter case."""
    known = {zone.lower(): zone for zone in available_timezones()}
    if name.lower() not in known:
        raise UsageError(f"there is no time zone {name[:60]!r}", _what_to_use(name.strip().lower(), known))
    return known[name.lower()]


def _what_to_use(name: str, known: dict[str, str]) -> str:
    """Only a place's name is corrected by likeness. Among offsets and abbreviations, the nearest is another zone."""
    if offset := _OFFSET.fullmatch(name):
        sign, hours, minutes = offset.groups()
        fixed = known.get(f"etc/gmt{'-' if sign == '+' else '+'}{int(hours)}")
        if fixed and minutes in (None, "00"):
            return f"{_NAME_A_PLACE}; or, with no summer time, UTC{sign}{int(hours)} is {fixed}, whose sign is reversed"
        return _NAME_A_PLACE
    for abbreviations, places in _PLACES_BY_ABBREVIATION.items():
        if name in abbreviations.split():
            return f"name a place, such as {places}"
    by_city = {zone.rpartition("/")[2]: spelt for zone, spelt in sorted(known.items(), reverse=True) if "/" in zone}
    if zone := by_city.get(name.replace(" ", "_")):
        return f"did you mean {zone}?"
    if len(name) <= _LONGEST_ABBREVIATION or re.search(r"\d", name):
        return _NAME_A_PLACE
    return suggest(name, known.values(), _NAME_A_PLACE)
