"""Processes that start at each boot, and again when they die. `box-guest service` writes their definitions."""

import asyncio
import json
import os
import signal
import time
from contextlib import closing, suppress
from itertools import count

from box_guest.protocol import SERVICE_LOGS, SERVICES
from box_guest.protocol.requests import GetEnvironment
from box_guest.protocol.streams import LinkLostError, Message, StreamClosedError
from box_guest.supervisor import processes, subreaper, tasks
from box_guest.supervisor.descriptors import Descriptor
from box_guest.supervisor.files import read_text, replace_text
from box_guest.supervisor.port import Uplink

_HALF_A_LOG = 1024 * 1024
"""The size at which a log is rotated. One earlier file is kept."""
_LONGEST_PAUSE = 60
_GRACE = 10
MAX_SERVICES = 32


class Service:
    def __init__(self, name: str, definition: Message, uplink: Uplink) -> None:
        self.name = name
        self._definition = definition
        self._uplink = uplink
        self._state: Message = {"state": "starting", "pid": None, "restarts": 0, "last_exit": None}
        self._stopping = asyncio.Event()
        self._task = tasks.start(self._keep_up())

    def describe(self) -> Message:
        return {
            "name": self.name,
            "command": self._definition["argv"],
            "cwd": self._definition.get("cwd"),
        } | self._state

    async def stop(self) -> None:
        self._stopping.set()
        await self._task

    async def _keep_up(self) -> None:
        """Runs the service until it is stopped. The pause before a restart doubles while it keeps exiting early."""
        pause = 0.5
        for restarts in count():
            env: dict[str, str] = {}
            await tasks.race(self._ask_for_environment(env), self._stopping.wait())
            if self._stopping.is_set():
                return
            started = time.monotonic()
            self._state["restarts"] = restarts
            code = await self._run(env)
            ran_for = time.monotonic() - started
            pause = 1 if ran_for > _LONGEST_PAUSE else min(2 * pause, _LONGEST_PAUSE)
            self._state |= {"state": "waiting", "pid": None, "last_exit": code}
            if not self._stopping.is_set():
                self._log(f"hopd: the service exited {code}, and starts again in {pause:g}s\n".encode())
            await tasks.race(asyncio.sleep(pause), self._stopping.wait())

    async def _ask_for_environment(self, env: dict[str, str]) -> None:
        """Fills `env` with the service's variables, asking the daemon until it gives them.

        They are asked for at each start, so that secrets are current and on no disk. A box with no owner gets none.
        """
        while not env:
            introduced = self._uplink.next_introduction()
            with suppress(LinkLostError, StreamClosedError):
                link = await self._uplink.wait()
                with await link.open(GetEnvironment(op="environment")) as stream:
                    reply = await stream.receive()
                    if reply:
                        env |= reply["reply"]
            if not env:
                await tasks.race(introduced.wait(), asyncio.sleep(_GRACE))

    async def _run(self, env: dict[str, str]) -> int:
        """Runs the command until it exits or the service is stopped, ends what is left, and returns the exit status."""
        out_read, out_write = os.pipe()
        report_read, report_write = os.pipe()
        in_read, in_write = os.pipe()  # Nothing is written to this pipe, so the command's input is empty.
        streams = (in_read, out_write, os.dup(out_write))
        definition = self._definition
        if definition.get("path"):
            env["PATH"] = definition["path"]
        subreaper_pid = subreaper.fork_subreaper(
            lambda: processes.spawn(definition["argv"], env, streams, cwd=definition.get("cwd")), streams, report_write
        )
        all_gone = processes.exit_of(subreaper_pid)
        for descriptor in (*streams, in_write, report_write):
            os.close(descriptor)
        lines = b""

        async def watch() -> None:
            nonlocal lines
            while data := await report.read():
                lines += data
                self._state |= {"state": "running", "pid": int(lines.split()[0])}

        with closing(Descriptor(out_read)) as output, closing(Descriptor(report_read)) as report:
            copying = tasks.start(self._copy_to_log(output))
            watching = tasks.start(watch())
            await tasks.race(asyncio.wait([watching]), self._stopping.wait())
            subreaper.send_signal(subreaper.descendants(subreaper_pid), signal.SIGTERM)
            await asyncio.wait([all_gone], timeout=_GRACE)
            await subreaper.kill_all_under(subreaper_pid, all_gone)
            output.finish()
            await asyncio.wait([copying, watching])
        return subreaper.exit_status_in(lines)

    async def _copy_to_log(self, output: Descriptor) -> None:
        while data := await output.read():
            self._log(data)
            await asyncio.sleep(0)

    def _log(self, data: bytes) -> None:
        with suppress(OSError):  # A full disk must not stop the service.
            os.makedirs(SERVICE_LOGS, exist_ok=True)
            path = f"{SERVICE_LOGS}/{self.name}.log"
            with open(path, "ab") as log:
                log.write(data)
                if log.tell() > _HALF_A_LOG:
                    os.replace(path, f"{path}.1")


class Services:
    def __init__(self, uplink: Uplink) -> None:
        self._uplink = uplink
        self._services: dict[str, Service] = {}
        self._changing = asyncio.Lock()

    def start_all(self) -> None:
        if not os.path.isdir(SERVICES):
            return
        for file in sorted(os.listdir(SERVICES)):
            with suppress(OSError, ValueError, TypeError, KeyError):
                name = file.removesuffix(".json")
                definition = json.loads(read_text(f"{SERVICES}/{file}"))
                if file.endswith(".json") and definition["argv"]:
                    self._services[name] = Service(name, definition, self._uplink)

    async def stop_all(self) -> None:
        await asyncio.gather(*(service.stop() for service in self._services.values()))

    async def answer(self, request: Message) -> Message:
        """Answers a call from `box-guest service` with the list of services. Raises OSError.

        If the request has a `name`, that service is first replaced by the `definition`, or removed if there is none.
        """
        if name := request.get("name"):
            async with self._changing:
                await self._replace(name, request.get("definition"))
        return {"services": [service.describe() for service in self._services.values()]}

    async def _replace(self, name: str, definition: Message | None) -> None:
        path = f"{SERVICES}/{name}.json"
        if definition and name not in self._services and len(self._services) >= MAX_SERVICES:
            raise OSError(f"a box may have {MAX_SERVICES} services")
        if definition:
            os.makedirs(SERVICES, exist_ok=True)
            replace_text(path, json.dumps(definition))
        else:
            os.unlink(path)
        await processes.run_as_root(["sync", "--file-system", "/"])
        if earlier := self._services.get(name):
            await earlier.stop()
            del self._services[name]
        if definition:
            self._services[name] = Service(name, definition, self._uplink)
        else:
            for log in (f"{name}.log", f"{name}.log.1"):
                with suppress(FileNotFoundError):
                    os.unlink(f"{SERVICE_LOGS}/{log}")
