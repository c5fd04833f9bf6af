"""Wires the supervisor together, and hands each of the daemon's requests to its handler."""

import asyncio
import os
import signal
import socket
from collections.abc import Awaitable, Callable
from functools import partial

from box_guest import GATEWAY_PORT
from box_guest.streams import Message, Stream
from box_guest.supervisor import calls, commands, processes, relay, system, tasks
from box_guest.supervisor.jobs import Jobs
from box_guest.supervisor.port import Port, Uplink

Handler = Callable[[Stream, Message], Awaitable[Message]]


class Supervisor:
    def __init__(self) -> None:
        self._uplink = Uplink(self._on_stream)
        jobs = Jobs()
        self._handlers: dict[str, Handler] = {
            "introduce": system.introduce,
            "quiesce": system.quiesce,
            "command": commands.run_command,
            "job.join": jobs.join,
            "job.forget": jobs.forget,
        }

    async def run(self, port: str) -> None:
        # With no handler, the first process cannot be sent a signal from inside the box.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        system.prepare()
        processes.reap_children()
        gateway = socket.create_server(("127.0.0.1", GATEWAY_PORT))
        tasks.start(relay.accept_all(gateway, partial(relay.send_up, self._uplink, {"op": "gateway"})))
        async with await calls.listen(self._uplink):
            Port(os.open(port, os.O_RDWR), self._uplink)
            await asyncio.Event().wait()

    def _on_stream(self, stream: Stream) -> None:
        tasks.start(self._serve(stream))

    async def _serve(self, stream: Stream) -> None:
        with stream:
            if (request := await stream.receive()) is None:
                return
            try:
                stream.close(await self._handlers[request["op"]](stream, request))
            except (OSError, ValueError, KeyError) as error:
                stream.close({"error": {"code": "failed", "message": str(error)[:500], "hint": ""}})
