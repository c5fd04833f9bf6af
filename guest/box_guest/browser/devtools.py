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
# The box is the sandbox. Chromium's own needs user namespaces, which a container does not have.
_FLAGS = ("--no-sandbox", "--no-zygote", "--disable-gpu", "--disable-quic", "--disable-background-networking")
_WINDOW = ("--window-size=1280,800", "--hide-scrollbars", "--mute-audio")


class RefusedError(Exception):
    """Chromium answered a request with an error."""


class DevTools:
    """Every wait raises TimeoutError at `deadline`."""

    def __init__(self, requests: int, replies: int) -> None:
        self.deadline = 0.0
        self.session: str | None = None
        self.on_event: Callable[[str, Message], None] = lambda *_: None
        self._requests, self._replies = requests, replies
        self._held = bytearray()
        self._count = 0

    def set_timeout(self, seconds: float) -> None:
        self.deadline = time.monotonic() + seconds

    def send(self, method: str, **params: object) -> int:
        self._count += 1
        message = {"id": self._count, "method": method, "params": params}
        with suppress(BrokenPipeError), open(self._requests, "wb", closefd=False) as pipe:
            pipe.write(json.dumps(message | ({"sessionId": self.session} if self.session else {})).encode() + b"\0")
        return self._count

    def call(self, method: str, **params: object) -> Message:
        number = self.send(method, **params)
        while (message := self.receive()).get("id") != number:
            pass
        if "error" in message:
            raise RefusedError(message["error"].get("message", ""))
        return dict(message["result"])

    def receive(self) -> Message:
        """Raises EOFError if Chromium has ended."""
        searched = 0
        while (end := self._held.find(0, searched)) < 0 or time.monotonic() > self.deadline:
            left, searched = self.deadline - time.monotonic(), len(self._held)
            if left <= 0 or not select.select([self._replies], [], [], left)[0]:
                raise TimeoutError
            if not (data := os.read(self._replies, 1 << 20)):
                raise EOFError
            self._held += data
        message: Message = json.loads(self._held[:end].decode(errors="replace"))
        del self._held[: end + 1]
        if message.get("method") == "Inspector.targetCrashed":
            raise EOFError
        if "method" in message:
            self.on_event(message["method"], message.get("params", {}))
        return message


@contextmanager
def start_chromium() -> Iterator[DevTools]:
    env = install.environment()
    (their_requests, requests), (replies, their_replies) = os.pipe(), os.pipe()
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
            last = printed.read().decode(errors="replace").strip().rpartition("\n")[2][-300:]
            raise CommandError(f"Chromium crashed: {last}", "the page may need a larger box", 1) from None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
