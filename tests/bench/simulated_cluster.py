"""A stand-in for Nomad, its nodes and their guests, in one process. Only the tunnels and the links on them are real.

It serves on the listening socket whose number it is given. POST /rate/N has every run print N lines a second.
"""

import asyncio
import json
import random
import resource
import socket
import sys
from contextlib import suppress

import uvicorn
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from box_guest.supervisor import tasks
from box_guest.supervisor.port import Port, Uplink
from hopd.drivers.guest_package import guest_release
from hopd.drivers.nomad.tunnel import CONFIG_VARIABLE, DAEMON_NAME, VERSION, Tunnel, dialling_context, splice

LINE = b"x" * 199 + b"\n"
NODE = {"ID": "1", "Name": "simulated", "Status": "ready", "SchedulingEligibility": "eligible", "Drain": False}
NODE |= {"CreateIndex": 1, "NodeResources": {"Memory": {"MemoryMB": 1 << 30}}}
NOTHING_CHANGED = {"root": "/home/dev", "main": None, "stragglers": False, "sizes": [0] * 4}
FOLDER = {
    "begin": {"cwd": "/home/dev"},
    "end": NOTHING_CHANGED | {name: [] for name in ("files", "branches", "leftovers")},
}


class Box:
    """A task and its guest."""

    rate = 0

    def __init__(self, name, task_config):
        self.name = name
        self.acknowledged = 0
        self.joined = False
        self._task_config = task_config
        self._ended = asyncio.Event()
        self.dialling = asyncio.create_task(self._keep_dialling())

    async def _keep_dialling(self):
        tls, pause = dialling_context(self._task_config["daemon"], self._task_config["own"]), 0.05
        while True:
            with suppress(OSError):
                _, tunnel = await asyncio.get_running_loop().create_connection(
                    lambda: Tunnel(lambda _: None, lambda stream: tasks.start(self._as_task(stream))),
                    *self._task_config["dial"],
                    ssl=tls,
                    server_hostname=DAEMON_NAME,
                )
                await tunnel.link.lost.wait()
            await asyncio.sleep(pause := min(pause * 2, 2))

    async def _as_task(self, stream):
        with stream, suppress(ConnectionError):
            op = (await stream.receive())["op"]
            if op == "connect":
                ours, theirs = socket.socketpair()
                port = Port(theirs.detach(), Uplink(lambda inner: tasks.start(self._as_guest(inner))))
                await splice(stream, ours)
                port.close()
            elif op == "wait":
                await tasks.race(self._ended.wait(), stream.closed.wait())
            elif op in ("kill", "suspend"):
                self._ended.set()
            stream.close(
                {"done": True, "version": VERSION, "allocation": self.name, "token": self.name, "running": True}
            )

    async def _as_guest(self, stream):
        with stream, suppress(ConnectionError):
            request = await stream.receive()
            if request["op"] == "job.join":
                await self._print(stream)
            elif "argv" in request:
                await stream.write(json.dumps(FOLDER.get(request["argv"][2], FOLDER["begin"])).encode() + b"\n")
            elif request.get("command", "").isdecimal():
                for _ in range(int(request["command"])):
                    await stream.write(bytes(1 << 20))
            stream.close({"exit": 0, "release": guest_release()})

    async def _print(self, stream):
        stream.on_note = lambda note: setattr(self, "acknowledged", note.get("acknowledge", self.acknowledged))
        await stream.send({})
        self.joined = True
        due = asyncio.get_running_loop().time() + random.random()
        while not stream.closed.is_set():
            await asyncio.sleep(due - asyncio.get_running_loop().time())
            due = max(due, asyncio.get_running_loop().time() - 1) + 1 / (Box.rate or 1)
            if Box.rate:
                await stream.write(LINE)


boxes = {}


async def answer(request):
    match request.method, *request.path_params["path"].removeprefix("v1/").split("/"):
        case "GET", "nodes":
            await asyncio.sleep(0 if request.query_params["index"] == "0" else 30)
            return JSONResponse([NODE], headers={"X-Nomad-Index": "1"})
        case "POST", "jobs":
            job = (await request.json())["Job"]
            boxes[job["ID"]] = Box(job["ID"], json.loads(job["TaskGroups"][0]["Tasks"][0]["Env"][CONFIG_VARIABLE]))
            return JSONResponse({"EvalID": "1"})
        case "GET", "evaluation", _:
            return JSONResponse({"Status": "complete"})
        case "GET", "job", name, "allocations":
            return JSONResponse([{"ID": name, "NodeName": NODE["Name"], "ClientStatus": "running"}])
        case "DELETE", "job", name if name in boxes:
            boxes.pop(name).dialling.cancel()
        case "POST", "rate", rate:
            Box.rate = int(rate)
            lines = sum(box.acknowledged for box in boxes.values()) // len(LINE)
            return JSONResponse({"lines": lines, "joined": sum(box.joined for box in boxes.values())})
        case "POST", "unjoin":
            for box in boxes.values():
                box.joined = False
    return JSONResponse({})


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    app = Starlette(routes=[Route("/{path:path}", answer, methods=["GET", "POST", "DELETE"])])
    server = uvicorn.Server(uvicorn.Config(app, log_level="error", timeout_keep_alive=600))
    server.run([socket.socket(fileno=int(sys.argv[1]))])
