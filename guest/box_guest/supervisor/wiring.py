"""Wires the supervisor together, and hands each of the daemon's requests to its handler."""

import asyncio
import os
import signal
import socket
from functools import partial
from typing import Never, cast

from box_guest.protocol import GATEWAY_PORT
from box_guest.protocol.requests import OpenGateway, RequestToBox
from box_guest.protocol.streams import Message, Stream
from box_guest.supervisor import calls, commands, forwards, image, network, processes, relay, routing, system, tasks
from box_guest.supervisor.drive import Drive
from box_guest.supervisor.envd import sandbox
from box_guest.supervisor.envd.methods import Envd
from box_guest.supervisor.jobs import Jobs
from box_guest.supervisor.machine_saving import SaveHandlers
from box_guest.supervisor.port import Uplink, serve_link
from box_guest.supervisor.services import Services


class Supervisor:
    def __init__(self) -> None:
        self._uplink = Uplink(self._on_stream)
        self._drive = Drive(self._uplink)
        self._services = Services(self._uplink)
        self._jobs = Jobs(self._uplink)
        self._listeners = forwards.Listeners()
        self._saving = SaveHandlers(self._uplink, self._drive, self._jobs)
        self._envd = Envd()

    async def run(self, port: str) -> None:
        """Prepares the box, and then serves the link for ever.

        `port` is a serial port's path in a VM, and the number of an inherited socket in a container.
        """
        # The kernel drops signals that PID 1 has no handler for, so this keeps SIGINT from ending the box.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        is_container = port.isdecimal()
        if is_container:
            os.set_inheritable(int(port), False)
        image.adapt()
        sandbox.restore()
        held_syns = routing.set_up(is_container)
        processes.reap_children()
        asyncio.get_running_loop().add_signal_handler(
            signal.SIGPWR, lambda: tasks.start(system.power_off(self._services))
        )
        tasks.start(self._drive.keep_mounted())
        await asyncio.sleep(0)  # sshfs starts while the rest is made ready.
        system.prepare()
        network.Network(self._uplink).serve(held_syns)
        gateway = socket.create_server(("127.0.0.1", GATEWAY_PORT))
        forward_to_gateway = partial(relay.forward_to_daemon, self._uplink, OpenGateway(op="gateway"))
        tasks.start(relay.accept_all(gateway, forward_to_gateway))
        async with await calls.listen(self._uplink, self._services):
            await self._drive.mount_attempted.wait()
            self._services.start_all()
            await serve_link(port, self._uplink)

    def _on_stream(self, stream: Stream) -> None:
        tasks.start(self._serve(stream))

    async def _serve(self, stream: Stream) -> None:
        with stream:
            request = await stream.receive()
            if request is None:
                return
            try:
                result = await self._handle(stream, cast(RequestToBox, request))
                stream.close(result)
            except (OSError, ValueError, KeyError, OverflowError) as error:
                message = getattr(error, "strerror", None) or str(error)
                stream.close({"error": {"code": "failed", "message": message[:500], "hint": ""}})

    async def _handle(self, stream: Stream, request: RequestToBox) -> Message:
        """Hands the request to its handler, and returns the result to close the stream with."""
        match request["op"]:
            case "introduce":
                return await self._saving.introduce(stream, request)
            case "hold":
                return await self._saving.hold(stream, request)
            case "hush":
                return await self._saving.pause_link(stream)
            case "release":
                return await self._saving.release()
            case "measure":
                return await self._saving.measure()
            case "refresh":
                return await system.refresh(request)
            case "quiesce":
                return await system.quiesce(self._services)
            case "command":
                return await commands.run_command(stream, request)
            case "connect":
                return await forwards.connect(stream, request)
            case "listen":
                return await self._listeners.listen(stream, request)
            case "accept":
                return await self._listeners.accept(stream, request)
            case "envd":
                return await self._envd.serve(stream, request)
            case "job.join":
                return await self._jobs.join(stream, request)
            case "job.tell":
                return self._jobs.tell(request)
            case "job.forget":
                return await self._jobs.forget(request)
            case _:
                raise _unknown_request(request)


def _unknown_request(request: Never) -> KeyError:
    """Returns the error for a request that this supervisor does not know, as a later release's daemon may send.

    The parameter's type makes mypy report any request in `RequestToBox` that has no handler.
    """
    return KeyError(cast(Message, request)["op"])
