"""Git's framing: four hex digits of length, which count themselves, and then the data."""

FLUSH = b"0000"
DELIMITER = b"0001"
MAX_DATA = 65515


def pkt_line(data: bytes | str) -> bytes:
    """Frames `data` as one packet. A string gets a newline at its end, and bytes are sent as they are."""
    if isinstance(data, str):
        data = f"{data}\n".encode(errors="replace")
    return b"%04x%s" % (len(data) + 4, data)


def data_size(header: bytes) -> int | None:
    """Returns the size of the data that follows a header, or None for a flush or a delimiter. Raises ValueError."""
    is_four_hex_digits = len(header) == 4 and not header.strip(b"0123456789abcdefABCDEF")
    if not is_four_hex_digits or 1 < int(header, 16) < 4:
        raise ValueError("that is not git's protocol")
    return None if header in (FLUSH, DELIMITER) else int(header, 16) - 4
