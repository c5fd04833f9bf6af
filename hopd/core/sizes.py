"""Sizes as people type and read them."""

import re

from hopd.core.errors import UsageError

_UNITS = "KMGT"


def parse_size(text: str, option: str) -> int:
    """Returns the bytes in a size such as `512M` or `1.5G`. `option` is named in the error if the text is not one.

    A bare number other than 0 is refused, since its unit is ambiguous.
    """
    if text.strip() == "0":
        return 0
    match = re.fullmatch(rf"(\d{{1,6}}(?:\.\d+)?) ?([{_UNITS}])(?:I?B)?", text.strip().upper(), re.ASCII)
    if not match:
        raise UsageError(f"{text[:40]!r} is not a size such as 512M or 2G", f"correct {option}")
    number, unit = match.groups()
    power = _UNITS.index(unit) + 1
    unit_size: int = 1024**power
    return int(float(number) * unit_size)


def format_size(size: int) -> str:
    """Returns a number of bytes as text such as `1.5G`, in the largest unit that it fills, and at least in K."""
    if not size:
        return "0"
    power = (size.bit_length() - 1) // 10
    power = min(len(_UNITS), max(1, power))
    return f"{round(size / 1024**power, 1):g}{_UNITS[power - 1]}"
