"""Every read operation through SSH, the SDK, HTTP and MCP, each on a connection that is already open."""

import asyncio
import http.client
import json
import statistics
from contextlib import closing
from functools import partial
from urllib.parse import urlencode

from hopd.api.table import OPERATIONS
from hopd.client import Hopd
from hopd.client._portal import run_blocking
from hopd.doors.cli import dispatch
from hopd.doors.http_api.routes import PREFIX
from tests.bench.figures import Ratio, alternately, clocked
from tests.bench.records import multiply
from tests.support import stand_in
from tests.support.http_api import as_http

DRIVER, FLAGS = "container", ()
FEW, MANY = 10, 10_000
# Each command, with the resource or the tool that gives the same over MCP.
READS = {
    "ps": "hopbox://fleet",
    "show first": None,
    "wait first": ("box_wait", {"box": "first"}),
    "diff first": ("box_diff", {"box": "first"}),
    "output first report": ("box_output", {"box": "first", "path": "report"}),
    "log first": "hopbox://box/first/log",
    "trace first": "hopbox://box/first/trace",
    "asks": "hopbox://asks",
    "digest": ("fleet_digest", {}),
    "usage": ("fleet_usage", {}),
    "schedule ls": "hopbox://schedules",
    "session ls": ("session_list", {}),
    "session log {session}": "hopbox://session/{session}/events",
    "trash ls": ("trash_list", {}),
    "images": "hopbox://images",
    "home ls": "hopbox://home",
    "version": "hopbox://version",
    **dict.fromkeys(("egress show first", "snapshot ls", "secret ls", "token ls", "surfaces", "notify show")),
    **dict.fromkeys(("whoami", "key ls", "user ls", "audit", "drivers", "cap ls", "project show app")),
    "project ls": ("project_list", {}),
    "forge ls": ("forge_list", {}),
}
_NOT_TIMED = {"events", "mcp", "surface events"}  # None of these is a command with a reply.
# MCP gives only one page of the boxes here, so with many of them its time is not comparable.
_ONE_PAGE_OVER_MCP = {"ps"}


class Clients:
    """Each method returns a function that performs the command once, and parses its JSON."""

    def __init__(self, hopd, connection, token, mcp):
        self._control, self._connection, self._token, self._mcp = hopd._inner._control, connection, token, mcp
        greeting = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "b", "version": "1"}}
        self._call_mcp("initialize", greeting)
        mcp.stdin.write(b'{"jsonrpc": "2.0", "method": "notifications/initialized"}\n')

    def over_ssh(self, command):
        async def perform():
            printed = bytearray()
            with closing(await self._control.connection.open(f"{command} --json")) as channel:
                while chunk := await channel.read():
                    printed += chunk.data if chunk.stream == "stdout" else b""
            assert channel.status == 0
            json.loads(printed)

        return lambda: run_blocking(asyncio.wait_for(perform(), 600))

    def over_the_sdk(self, command):
        operation, command_line = dispatch.parse(command)
        return lambda: run_blocking(self._control.call(operation.name, **command_line.values))

    def over_http(self, command):
        request = as_http(command)
        path = f"{PREFIX}{request['url']}?{urlencode(request['params'])}"

        def perform():
            self._connection.request("GET", path, headers={"Authorization": f"Bearer {self._token}"})
            reply = self._connection.getresponse()
            assert reply.status == 200
            json.load(reply)

        return perform

    def over_mcp(self, way):
        if isinstance(way, str):
            return partial(self._call_mcp, "resources/read", {"uri": way})
        return partial(self._call_mcp, "tools/call", {"name": way[0], "arguments": way[1]})

    def _call_mcp(self, method, params):
        self._mcp.stdin.write(
            json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).encode() + b"\n"
        )
        self._mcp.stdin.flush()
        assert not json.loads(self._mcp.stdout.readline())["result"].get("isError")


def measure(daemon, person):
    reads = {name for name, operation in OPERATIONS.items() if operation.is_read_only}
    assert {dispatch.parse(command)[0].name for command in READS} == reads - _NOT_TIMED
    admin = daemon.person("admin", "--admin")
    admin.cli("delegate --name first seq 100 | tee report").ok()
    (first,) = admin.json("wait first")
    admin.cli("notify set http://11.0.0.1/topic --digest 03:00").ok()
    admin.cli("project set app", stdin='setup = "true"').ok()
    admin.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
    stand_in.install(admin, stand_in.SUCCESS)
    session = admin.cli("session start odd hello").ok().strip()
    admin.cli("wait odd").ok()
    hopd = Hopd(f"localhost:{daemon.port}", key_file=admin.key, known_hosts=daemon.state / "known_hosts")
    connection = http.client.HTTPConnection("127.0.0.1", daemon.http_port)
    with hopd, closing(connection), admin.start("cli", "mcp") as mcp:
        clients = Clients(hopd, connection, admin.json("token new bench")["token"], mcp)
        for numbers in (range(FEW), range(FEW, MANY)):
            multiply(daemon, first["id"], numbers)
            for command, way in READS.items():
                way = way.format(session=session) if isinstance(way, str) else way
                yield _compare(clients, command.format(session=session), way, numbers.stop)


def _compare(clients, command, way, boxes):
    name = dispatch.parse(command)[0].name
    calls = {"SSH": clients.over_ssh(command), "SDK": clients.over_the_sdk(command), "HTTP": clients.over_http(command)}
    if way and not (boxes == MANY and name in _ONE_PAGE_OVER_MCP):
        calls["MCP"] = clients.over_mcp(way)
    is_slow = max(clocked(call) for call in calls.values()) > 0.2
    timings = alternately(3 if is_slow else 21, *(partial(clocked, call) for call in calls.values()))
    samples = dict(zip(calls, timings, strict=True))
    fastest, *_, slowest = sorted(samples, key=lambda door: statistics.median(samples[door]))
    return Ratio(f"{name}, {boxes:,} boxes: {slowest}", samples[slowest], fastest, samples[fastest], at_most=1.5)
