"""Reads the files of a multipart form as they come. Starlette's own reader would first store each on the host."""

import re
from collections.abc import AsyncIterator
from typing import NamedTuple

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from hopd.doors.e2b.errors import EnvdError

_LONGEST_HEADERS = 16 * 1024
# As HTML's forms escape them.
_ESCAPES = {b"%22": b'"', b"%0A": b"\n", b"%0D": b"\r"}


class FileStart(NamedTuple):
    name: str


async def file_parts(content_type: str, pieces: AsyncIterator[bytes]) -> AsyncIterator[FileStart | bytes]:
    """For each part that is called `file`: its start, and then its bytes."""
    found: list[FileStart | bytes] = []
    headers, is_file, is_whole = bytearray(), False, False

    def on_header(data: bytes, start: int, end: int) -> None:
        headers.extend(data[start:end])
        if len(headers) > _LONGEST_HEADERS:
            raise FormParserError("a part's headers are too long")

    def on_headers_finished() -> None:
        nonlocal is_file
        line = re.search(rb"(?im)^content-disposition(.*)", headers)
        options = parse_options_header(bytes(line[1]) if line else b"")[1]
        headers.clear()
        if is_file := options.get(b"name") == b"file":
            name = re.sub(b"|".join(_ESCAPES), lambda it: _ESCAPES[it[0]], options.get(b"filename", b""))
            found.append(FileStart(name.decode(errors="replace")))

    def on_part_data(data: bytes, start: int, end: int) -> None:
        if is_file:
            found.append(data[start:end])

    def on_end() -> None:
        nonlocal is_whole
        is_whole = True

    try:
        parser = MultipartParser(
            parse_options_header(content_type)[1].get(b"boundary", b""),
            {
                "on_header_field": on_header,
                "on_header_value": on_header,
                "on_header_end": lambda: headers.extend(b"\n"),
                "on_headers_finished": on_headers_finished,
                "on_part_data": on_part_data,
                "on_end": on_end,
            },
        )
        async for piece in pieces:
            parser.write(piece)
            for part in found:
                yield part
            found.clear()
    except FormParserError as error:
        raise EnvdError("invalid_argument", f"the form cannot be read: {error}") from None
    if not is_whole:
        raise EnvdError("invalid_argument", "the form is cut short")
