"""Chromium, and its DevTools protocol over a pair of pipes: JSON messages, each ended by a NUL."""

import json
import os
import select
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from box_guest.browser import install
from box_guest.protocol.failure import CommandError

Message = dict[str, Any]
# The box already confines Chromium. Its own confinement needs user namespaces, which a container does not have.
_FLAGS = ("--no-sandbox", "--no-zygote", "--disable-gpu", "--disable-quic", "--disable-background-networking")
_WINDOW = ("--window-size=1280,800", "--hide-scrollbars", "--mute-audio")


class RefusedError(Exception):
    """Chromium answered a request with an error."""


class DevTools:
    """A connection to Chromium, over two descriptors. Every wait raises TimeoutError at `deadline`."""

    def __init__(self, requests: int, replies: int) -> None:
        self.deadline = 0.0
        self.session: str | None = None
        """The id of the DevTools session that requests go to, once a page is attached."""
        self.on_event: Callable[[str, Message], None] = lambda *_: None
        self._requests = requests
        self._replies = replies
        self._buffer = bytearray()
        self._last_id = 0

    def set_timeout(self, seconds: float) -> None:
        self.deadline = time.monotonic() + seconds

    def send(self, method: str, **params: object) -> int:
        """Sends a request without waiting for its reply, and returns the request's id."""
        self._last_id += 1
        message = {"id": self._last_id, "method": method, "params": params}
        if self.session:
            message["sessionId"] = self.session
        with suppress(BrokenPipeError), open(self._requests, "wb", closefd=False) as pipe:
            pipe.write(json.dumps(message).encode() + b"\0")
        return self._last_id

    def call(self, method: str, **params: object) -> Message:
        """Sends a request, and returns its result. Events that arrive meanwhile go to `on_event`."""
        request_id = self.send(method, **params)
        message = self.receive()
        while message.get("id") != request_id:
            message = self.receive()
        if "error" in message:
            raise RefusedError(message["error"].get("message", ""))
        return dict(message["result"])

    def receive(self) -> Message:
        """Returns the next message, after passing it to `on_event` if it is an event.

        Raises EOFError if Chromium has ended, or the page has crashed.
        """
        end = self._buffer.find(0)
        # Once the deadline has passed, this raises even if a whole message is waiting.
        while end < 0 or time.monotonic() > self.deadline:
            seconds_left = self.deadline - time.monotonic()
            if seconds_left <= 0 or not select.select([self._replies], [], [], seconds_left)[0]:
                raise TimeoutError
            data = os.read(self._replies, 1 << 20)
            if not data:
                raise EOFError
            searched = len(self._buffer)
            self._buffer += data
            end = self._buffer.find(0, searched)
        message: Message = json.loads(self._buffer[:end].decode(errors="replace"))
        del self._buffer[: end + 1]
        if message.get("method") == "Inspector.targetCrashed":
            raise EOFError
        if "method" in message:
            self.on_event(message["method"], message.get("params", {}))
        return message


@contextmanager
def start_chromium() -> Iterator[DevTools]:
    """Starts Chromium, after installing it if need be, and yields a connection to it. Chromium is killed afterwards."""
    env = install.environment()
    their_requests, requests = os.pipe()
    replies, their_replies = os.pipe()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile, tempfile.TemporaryFile() as printed:
        flags = [*_FLAGS, *_WINDOW, "--remote-debugging-pipe", f"--user-data-dir={profile}"]
        # Chromium expects the pipes as descriptors 3 and 4, and exits when they close.
        argv = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >&2', "sh", str(install.PROGRAM), *flags]
        process = subprocess.Popen(
            argv, stdin=their_requests, stdout=their_replies, stderr=printed, env=env, start_new_session=True
        )
        os.close(their_requests)
        os.close(their_replies)
        try:
            yield DevTools(requests, replies)
        except EOFError:
            printed.seek(0)
            last_line = printed.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise CommandError(f"Chromium crashed: {last_line[-300:]}", "the page may need a larger box", 1) from None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
