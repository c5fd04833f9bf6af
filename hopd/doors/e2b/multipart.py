"""Reads the files of a multipart form as they come. Starlette's own reader would first store each on the host."""

import re
from collections.abc import AsyncIterator
from typing import NamedTuple

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from hopd.doors.e2b.errors import EnvdError

_LONGEST_HEADERS = 16 * 1024
# HTML's forms escape these characters in a file's name.
_ESCAPES = {b"%22": b'"', b"%0A": b"\n", b"%0D": b"\r"}


class FileStart(NamedTuple):
    name: str


async def file_parts(content_type: str, pieces: AsyncIterator[bytes]) -> AsyncIterator[FileStart | bytes]:
    """Yields a FileStart and then the bytes of each part that is called `file`."""
    parsed: list[FileStart | bytes] = []
    headers = bytearray()
    is_file = False
    is_whole = False

    def on_header(data: bytes, start: int, end: int) -> None:
        headers.extend(data[start:end])
        if len(headers) > _LONGEST_HEADERS:
            raise FormParserError("a part's headers are too long")

    def on_headers_finished() -> None:
        nonlocal is_file
        disposition = re.search(rb"(?im)^content-disposition(.*)", headers)
        _, options = parse_options_header(bytes(disposition[1]) if disposition else b"")
        headers.clear()
        is_file = options.get(b"name") == b"file"
        if is_file:
            name = re.sub(b"|".join(_ESCAPES), lambda escape: _ESCAPES[escape[0]], options.get(b"filename", b""))
            parsed.append(FileStart(name.decode(errors="replace")))

    def on_part_data(data: bytes, start: int, end: int) -> None:
        if is_file:
            parsed.append(data[start:end])

    def on_end() -> None:
        nonlocal is_whole
        is_whole = True

    try:
        _, type_options = parse_options_header(content_type)
        parser = MultipartParser(
            type_options.get(b"boundary", b""),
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
            for part in parsed:
                yield part
            parsed.clear()
    except FormParserError as error:
        raise EnvdError("invalid_argument", f"the form cannot be read: {error}") from None
    if not is_whole:
        raise EnvdError("invalid_argument", "the form is cut short")
