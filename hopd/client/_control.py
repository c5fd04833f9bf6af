"""Calls the daemon's operations. Each request and reply is JSON, and the daemon checks the request."""

import base64
import json
import math
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from contextlib import aclosing, closing
from typing import Any

from hopd.client._connection import Connection
from hopd.client._errors import InvalidRequestError, from_daemon
from hopd.client._models import Event

OnOutput = Callable[[bytes], None]


def check_seconds(value: float, what: str) -> float:
    if not 0 <= value < math.inf:
        raise InvalidRequestError(f"{what} cannot be {value}", "give a number of seconds, 0 or more")
    return value


def check_options(options: Mapping[str, object], kind: type[Any], what: str) -> None:
    """Raises the TypeError that Python would raise for a keyword that a function lacks. `kind` is a TypedDict."""
    for name in options:
        if name not in kind.__optional_keys__:
            raise TypeError(f"{what} has no option {name!r}; it has {', '.join(kind.__annotations__)}")


def encoded(content: str | bytes) -> bytes:
    return content.encode() if isinstance(content, str) else content


def well_formed(text: str) -> str:
    """Returns the text with a question mark for each lone surrogate, which UTF-8 cannot carry."""
    return text.encode(errors="replace").decode()


def _as_plain_json(value: object) -> object:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Iterable):
        return list(value)
    raise TypeError(f"a {type(value).__name__} cannot be sent to hopd")


class Control:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    async def call(self, operation: str, /, **request: object) -> Any:
        return await self.call_with_input(operation, request, b"")

    async def call_with_input(
        self, operation: str, request: Mapping[str, object], content: bytes, on_output: OnOutput | None = None
    ) -> Any:
        """Calls an operation that takes a file or a tar. `on_output` is given its progress."""
        replies = [reply async for reply in self.replies(operation, request, content, on_output)]
        return replies[-1]

    async def replies(
        self, operation: str, request: Mapping[str, object], content: bytes = b"", on_output: OnOutput | None = None
    ) -> AsyncGenerator[Any, None]:
        """Yields each reply as it comes. A field that is None is left out of the request, and so takes its default."""
        fields = {name: value for name, value in request.items() if value is not None}
        first_line = json.dumps({"operation": operation, "request": fields}, default=_as_plain_json)
        unparsed = bytearray()
        last_stderr = b""
        with closing(await self.connection.open("sdk-call", f"{first_line}\n".encode() + content)) as channel:
            channel.write_eof()
            while chunk := await channel.read():
                if chunk.stream == "stderr":
                    last_stderr = chunk.data
                    if on_output:
                        on_output(chunk.data)
                    continue
                unparsed += chunk.data
                if b"\n" in chunk.data:
                    *lines, unparsed = unparsed.split(b"\n")
                    for message in map(json.loads, lines):
                        if "error" in message:
                            raise from_daemon(message["error"])
                        yield message["reply"]
        if channel.status != 0:
            await self.connection.raise_no_result(last_stderr.decode(errors="replace") if channel.status else "")

    async def events(
        self, operation: str, /, *, start: int, follow: bool, **request: object
    ) -> AsyncGenerator[Event, None]:
        """Yields a log's events from `start` on. Unless it follows the log, it asks for pages until one is empty."""
        while True:
            page_start = start
            async with aclosing(self.replies(operation, {**request, "start": start, "follow": follow})) as pages:
                async for page in pages:
                    start = max(start, page["next"])
                    if "run" in page:  # The next page must be of the same run, even if a newer one has begun.
                        request["run"] = page["run"]
                    for event in page["events"]:
                        yield Event._parse(event)
            if follow or start == page_start:
                return
