"""A running QEMU."""

import base64
import json
import logging
import re
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

import anyio
from qemu.qmp import EventListener, QMPClient, QMPError

from hopd.drivers.process import Process
from hopd.drivers.qemu.command import CONSOLE_SIZE
from hopd.drivers.sockets import connect_to
from hopd.tasks import until

_PATIENCE = 30
_OUT_OF_MEMORY = ("Out of memory and no killable processes", "System is deadlocked on memory")

# The library logs each lost connection as an error, and here that is how every machine ends.
logging.getLogger("qemu.qmp").setLevel(logging.CRITICAL)


class QemuMachine:
    def __init__(self, folder: Path, monitor: QMPClient, halts: EventListener, process: Process) -> None:
        self._folder = folder
        self._monitor = monitor
        self._halts = halts
        self._process = process
        self._console = b""
        self._reason = "the VM's process was killed"

    @classmethod
    async def find(cls, folder: Path) -> "QemuMachine | None":
        """Only QEMU holds the monitor's socket, so a connection proves that the recorded id is still QEMU's."""
        try:
            connection = connect_to(folder / "monitor.sock")
        except (FileNotFoundError, ConnectionRefusedError):
            return None
        monitor, halts = QMPClient(), EventListener("SHUTDOWN")
        monitor.register_listener(halts)
        try:
            with anyio.fail_after(_PATIENCE):
                await monitor.connect(connection)
        except (QMPError, TimeoutError) as error:
            connection.close()
            if isinstance(error, TimeoutError):
                await _process_in(folder).kill()
            return None
        return cls(folder, monitor, halts, _process_in(folder))

    async def execute(self, command: str, **arguments: object) -> Any:
        with anyio.fail_after(_PATIENCE):
            return await self._monitor.execute(command, {key.replace("_", "-"): it for key, it in arguments.items()})

    async def connect(self) -> socket.socket:
        return connect_to(self._folder / "link.sock")

    async def wait(self) -> str:
        async with until(self._process.ended.wait):
            with suppress(QMPError, TimeoutError, OSError, EOFError):
                if (await self.execute("query-status"))["status"] != "shutdown":
                    await self._halts.get()
                self._reason = _explain(await self.console())
                await self.kill()
            await anyio.sleep_forever()
        return self._reason

    async def kill(self) -> None:
        await self._process.kill()

    async def console(self) -> str:
        with suppress(QMPError, TimeoutError, OSError, EOFError):
            fresh = await self.execute("ringbuf-read", device="console", size=CONSOLE_SIZE, format="base64")
            self._console = (self._console + base64.b64decode(fresh))[-CONSOLE_SIZE:]
        # The registers and stack that follow a panic would push its cause out of sight.
        printed = re.sub(r"(Kernel panic - not syncing: .*\n)(?s:.*)", r"\1", self._console.decode(errors="replace"))
        return printed + complaints(self._folder)

    async def release(self) -> None:
        self._process.release()
        with suppress(QMPError, OSError, EOFError):
            await self._monitor.disconnect()


def complaints(folder: Path) -> str:
    """What QEMU itself has printed."""
    with suppress(FileNotFoundError), open(folder / "qemu.log", errors="replace") as log:
        return log.read(4096)
    return ""


def _process_in(folder: Path) -> Process:
    return Process(json.loads((folder / "sandbox.json").read_bytes())["child-pid"])


def _explain(console: str) -> str:
    if any(sign in console for sign in _OUT_OF_MEMORY):
        return "the box ran out of memory"
    if "Kernel panic - not syncing: " in console and "reboot: Power down" not in console:
        return "the box's kernel panicked: " + console.rpartition("not syncing: ")[2].partition("\n")[0].strip()[:200]
    return "the box was restarted from inside" if "reboot: Restarting" in console else "the box was powered off"
