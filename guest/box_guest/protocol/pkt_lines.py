"""Git's framing: four hex digits of length, which count themselves, and then the data."""

FLUSH, DELIMITER = b"0000", b"0001"
MAX_DATA = 65515


def pkt_line(data: bytes | str) -> bytes:
    """Text gets its newline."""
    data = f"{data}\n".encode(errors="replace") if isinstance(data, str) else data
    return b"%04x%s" % (len(data) + 4, data)


def data_size(header: bytes) -> int | None:
    """None for a flush or a delimiter. Raises ValueError."""
    if len(header) != 4 or header.strip(b"0123456789abcdefABCDEF") or 1 < int(header, 16) < 4:
        raise ValueError("that is not git's protocol")
    return None if header in (FLUSH, DELIMITER) else int(header, 16) - 4
