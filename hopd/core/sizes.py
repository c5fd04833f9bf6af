"""Sizes as people type and read them."""

import re

from hopd.core.errors import UsageError

_UNITS = "KMGT"


def parse_size(text: str, option: str) -> int:
    """Bytes from `512M` or `1.5G`. A bare number other than 0 is refused, since its unit is ambiguous."""
    if text.strip() == "0":
        return 0
    if found := re.fullmatch(rf"(\d{{1,6}}(?:\.\d+)?) ?([{_UNITS}])(?:I?B)?", text.strip().upper(), re.ASCII):
        return int(float(found[1]) * (1024 << 10 * _UNITS.index(found[2])))
    raise UsageError(f"{text[:40]!r} is not a size such as 512M or 2G", f"correct {option}")


def format_size(size: int) -> str:
    place = min(len(_UNITS), max(1, (size.bit_length() - 1) // 10))
    return f"{round(size / (1 << 10 * place), 1):g}{_UNITS[place - 1]}" if size else "0"
