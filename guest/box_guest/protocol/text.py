"""Text from a user or a box, made safe to show."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0))}
# Direction marks and line separators reorder or break the text around them.
_DIRECTIONS = {
    code: f"\\u{code:04x}" for code in (0x61C, 0x200E, 0x200F, *range(0x2028, 0x202F), *range(0x2066, 0x206A))
}
_IN_A_LINE = _CONTROLS | _DIRECTIONS | {9: "\\t", 10: "\\n", 13: "\\r"}
_IN_A_BLOCK = _IN_A_LINE | {9: "\t", 10: "\n"}


def well_formed(text: str) -> str:
    """Replaces lone surrogates, which can come from JSON or from bad bytes, and which UTF-8 cannot encode."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def line(text: str, width: int | None = None) -> str:
    """Returns the text as one line, with every control character escaped, cut to `width` characters."""
    if width is not None:
        text = text[: width + 1]
    shown = well_formed(text).translate(_IN_A_LINE)
    if width is None or len(shown) <= width:
        return shown
    return shown[: width - 1] + "…"


def block(text: str) -> str:
    """Returns the text with every control character escaped, except for newlines and tabs."""
    return well_formed(text).replace("\r\n", "\n").translate(_IN_A_BLOCK)


def nearest(word: str, choices: "Iterable[str]", likeness: float = 0.6) -> str | None:
    """Returns the choice that is most like `word`, ignoring case, or None if no choice is close enough."""
    from difflib import get_close_matches

    folded = {choice.lower(): choice for choice in choices}
    matches = get_close_matches(word[:100].lower(), folded, n=1, cutoff=likeness)
    return folded[matches[0]] if matches else None


def decode(data: bytes, errors: str = "replace") -> str:
    """Decodes a file as editors save it: UTF-8, with or without a BOM, or the UTF-16 that PowerShell writes."""
    from json import detect_encoding

    return data.decode(detect_encoding(data), errors)
