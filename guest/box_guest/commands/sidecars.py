"""usage: box-guest sidecars [ROOT]

Runs the other services of a dev container's Compose project, as root. Each has its own files, and shares the box's
network. ROOT is where the image is, while that is being built.
"""

import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from box_guest.images import strays
from box_guest.protocol import SIDECARS, SIDECARS_READY, SIDECARS_START_WITHIN
from box_guest.protocol.failure import CommandError
from box_guest.supervisor.subreaper import descendants, send_signal

_CLONE_NEWNS = 0x20000
_MS_BIND, _MS_REC, _MS_PRIVATE = 0x1000, 0x4000, 0x40000
_SHARED_WITH_THE_BOX = ("/dev", "/proc", "/sys", "/etc/resolv.conf")
_PORT_PATIENCE = 60
"""An image may expose a port that its command never opens, so a sidecar counts as ready after this many seconds."""
_GRACE = 8
_libc = ctypes.CDLL(None, use_errno=True)


class Sidecar:
    def __init__(self, definition: dict[str, Any], image_root: str) -> None:
        self.name: str = definition["name"]
        self._definition = definition
        self._image_root = image_root
        self._root = f"{image_root}{SIDECARS}/{self.name}.root"
        self._process: subprocess.Popen[bytes] | None = None

    def start(self, deadline: float) -> None:
        """Returns once the sidecar is ready: it has run, is healthy, or listens. Raises CommandError otherwise."""
        exposed = self._definition["ports"]
        free_ports = [port for port in exposed if not _is_open(port)]
        health = self._definition["health"]
        if exposed and not free_ports and not health:
            problem = f"the Compose service {self.name} exposes the port {exposed[0]}, which is taken"
            raise CommandError(problem, "all services share one network; give it another port, and a healthcheck", 1)
        process = self._process = self._spawn(self._definition["argv"])
        if self._definition["runs_once"]:
            self._wait_until(lambda: process.poll() == 0, deadline)
        elif health:
            self._wait_until(partial(self._is_healthy, deadline), deadline)
        elif free_ports:
            given_up = time.monotonic() + _PORT_PATIENCE
            self._wait_until(lambda: any(map(_is_open, free_ports)) or time.monotonic() > given_up, deadline)

    def raise_if_failed(self) -> None:
        if self._process and self._process.poll():
            raise CommandError(f"the Compose service {self.name} exited with {self._process.returncode}", "", 1)

    def ask_to_stop(self) -> None:
        name = self._definition["stop_signal"].removeprefix("SIG")
        if self._process:
            self._process.send_signal(int(name) if name.isdecimal() else getattr(signal, f"SIG{name}", signal.SIGTERM))

    def wait_for_its_end(self, deadline: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            if self._process:
                self._process.wait(max(0, deadline - time.monotonic()))

    def _wait_until(self, is_ready: Callable[[], bool], deadline: float) -> None:
        while not is_ready():
            self.raise_if_failed()
            if time.monotonic() > deadline:
                raise CommandError(f"the Compose service {self.name} did not become ready", "", 1)
            time.sleep(0.3)

    def _is_healthy(self, deadline: float) -> bool:
        probe = self._spawn(self._definition["health"], output=subprocess.DEVNULL)
        with suppress(subprocess.TimeoutExpired):
            return probe.wait(max(1, deadline - time.monotonic())) == 0
        return False

    def _spawn(self, argv: list[str], output: int | None = None) -> subprocess.Popen[bytes]:
        env = self._definition["env"]
        try:
            return subprocess.Popen(argv, env=env, stdout=output, stderr=output, preexec_fn=self._enter)
        except (OSError, subprocess.SubprocessError) as error:
            raise CommandError(f"the Compose service {self.name} could not run {argv[0]}: {error}", "", 1) from None

    def _enter(self) -> None:
        """Moves the calling process into the sidecar's files, as its user. Only that process sees the mounts."""
        _checked(_libc.unshare(_CLONE_NEWNS))
        _checked(_libc.mount(None, b"/", None, _MS_REC | _MS_PRIVATE, None))
        for path in _SHARED_WITH_THE_BOX:
            _bind(path, self._root + path)
        for target, source in self._definition["binds"].items():
            _bind(self._image_root + source, self._root + target)
        os.chroot(self._root)
        for folder in (*self._definition["folders"], self._definition["cwd"]):
            os.makedirs(folder, exist_ok=True)
        os.chdir(self._definition["cwd"])
        os.setgroups([])
        os.setgid(self._definition["gid"])
        os.setuid(self._definition["uid"])


def run(words: list[str]) -> int:
    image_root = words[0] if words else ""
    definitions = json.loads(Path(f"{image_root}{SIDECARS}/list.json").read_text())
    sidecars = [Sidecar(definition, image_root) for definition in definitions]
    ready = Path(image_root + SIDECARS_READY)
    ready.parent.mkdir(exist_ok=True)
    strays.inherit_orphans()
    signal.signal(signal.SIGTERM, _leave)
    try:
        deadline = time.monotonic() + SIDECARS_START_WITHIN
        for sidecar in sidecars:
            sidecar.start(deadline)
        ready.touch()
        while True:
            time.sleep(2)
            for sidecar in sidecars:
                sidecar.raise_if_failed()
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        ready.unlink(missing_ok=True)
        _stop(sidecars)


def _leave(_number: int, _frame: object) -> None:
    sys.exit(0)


def _stop(sidecars: list[Sidecar]) -> None:
    for sidecar in sidecars:
        sidecar.ask_to_stop()
    deadline = time.monotonic() + _GRACE
    for sidecar in sidecars:
        sidecar.wait_for_its_end(deadline)
    send_signal(descendants(os.getpid()), signal.SIGKILL)


def _bind(source: str, target: str) -> None:
    """Shows `source` at `target`. As in Docker, a source that does not exist becomes an empty folder."""
    if not os.path.exists(source):
        os.makedirs(source)
    if os.path.islink(target):
        os.unlink(target)
    if os.path.isdir(source):
        os.makedirs(target, exist_ok=True)
    elif not os.path.exists(target):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        Path(target).touch()
    _checked(_libc.mount(os.fsencode(source), os.fsencode(target), None, _MS_BIND | _MS_REC, None))


def _checked(result: int) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _is_open(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
