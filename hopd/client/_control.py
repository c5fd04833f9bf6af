"""Formats the daemon's control commands, and parses their JSON replies."""

import json
import math
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from contextlib import aclosing, closing
from typing import Any

from hopd.client._connection import Connection
from hopd.client._errors import InvalidRequestError, from_daemon
from hopd.client._models import Event

Option = str | float | bool | Iterable[str] | Mapping[str, str] | None
# `wait` exits 1 for work that has failed.
_STATUSES_WITH_RESULT = (0, 1)


def check_seconds(value: float, what: str) -> float:
    if not 0 <= value < math.inf:
        raise InvalidRequestError(f"{what} cannot be {value}", "give a number of seconds, 0 or more")
    return value


def duration(value: float | None, what: str) -> str | None:
    return None if value is None else f"{check_seconds(value, what):f}".rstrip("0").rstrip(".")


def encoded(content: str | bytes) -> bytes:
    return content.encode() if isinstance(content, str) else content


def joined(names: Iterable[str] | None) -> str | None:
    return names if names is None or isinstance(names, str) else ",".join(names)


def format_command(command: str, *names: str, **options: Option) -> str:
    """Every value is quoted, so that the daemon takes it for one word and never for an option."""
    words = [command]
    for keyword, given in ({"json": True} | options).items():
        flag = f"--{keyword.replace('_', '-')}"
        words += [flag] if given is True else [f"{flag}={_quoted(value)}" for value in _values(flag, given)]
    for name in names:
        if name.startswith("-"):
            raise InvalidRequestError(f"{name!r} is not a name or an id", "those never start with a dash")
        words.append(_quoted(name))
    return " ".join(words)


def _values(flag: str, given: Option) -> list[str]:
    if given is None or given is False:
        return []
    if isinstance(given, Mapping):
        if wrong := [key for key in given if "=" in key]:
            raise InvalidRequestError(f"{wrong[0]!r} is not a valid key for {flag[2:]}", "leave out the =")
        return [f"{key}={value}" for key, value in given.items()]
    return [str(given)] if isinstance(given, str | int | float) else list(given)


def _quoted(word: str) -> str:
    try:
        word.encode()
    except UnicodeEncodeError:
        raise InvalidRequestError(f"{word[:60]!r} is not valid text", "remove its lone surrogates") from None
    return "'" + word.replace("'", "'\\''") + "'"


class Control:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    async def call(self, command: str, *names: str, **options: Option) -> Any:
        return await self.run(format_command(command, *names, **options))

    async def call_with_text(self, text: str | None, command: str, *names: str, **options: Option) -> Any:
        """Runs a command whose last argument is free text, such as a task or an answer. The text is sent on stdin."""
        line = format_command(command, *names, **options)
        return await (self.run(line) if text is None else self.run(f"{line} -", text.encode(errors="replace")))

    async def call_raw(self, command: str, *names: str, **options: Option) -> bytes:
        """Runs a read-only command without --json, for output bytes that JSON could not hold."""
        printed = bytearray()
        with closing(await self.connection.open(format_command(command, *names, json=False, **options))) as channel:
            while chunk := await channel.read():
                printed += chunk.data if chunk.stream == "stdout" else b""
        if channel.status != 0:
            await self.call(command, *names, **options)  # Repeat with --json, to raise the error with its code.
            await self.connection.raise_no_result("")
        return bytes(printed)

    async def run(self, line: str, stdin: bytes = b"", on_stderr: Callable[[bytes], None] | None = None) -> Any:
        replies = [reply async for reply in self.replies(line, stdin, on_stderr)]
        return replies[-1] if replies else None

    async def replies(
        self, line: str, stdin: bytes = b"", on_stderr: Callable[[bytes], None] | None = None
    ) -> AsyncGenerator[Any, None]:
        """Each line of JSON as it comes."""
        pending, stderr_data = bytearray(), b""
        with closing(await self.connection.open(line, stdin)) as channel:
            channel.write_eof()
            while chunk := await channel.read():
                if chunk.stream == "stderr":
                    stderr_data = chunk.data
                    if on_stderr:
                        on_stderr(stderr_data)
                    continue
                pending += chunk.data
                if b"\n" in chunk.data:
                    *whole, pending = pending.split(b"\n")
                    for reply in map(json.loads, whole):
                        if isinstance(reply, dict) and "error" in reply:
                            raise from_daemon(reply["error"])
                        yield reply
        if channel.status not in _STATUSES_WITH_RESULT:
            await self.connection.raise_no_result(stderr_data.decode(errors="replace") if channel.status else "")

    async def events(
        self, command: str, name: str, start: int, follow: bool, **options: Option
    ) -> AsyncGenerator[Event, None]:
        while True:
            before, line = start, format_command(command, name, follow=follow, **options, **{"from": start})
            async with aclosing(self.replies(line)) as pages:
                async for page in pages:
                    start = max(start, page["next"])
                    options |= {"run": page["run"]} if "run" in page else {}  # So that the next page is of the same.
                    for event in page["events"]:
                        yield Event._parse(event)
            if follow or start == before:
                return
