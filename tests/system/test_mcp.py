"""MCP, through the SDK's client on both transports and both protocols, and through the real Claude Code."""

import json
import warnings
from contextlib import AsyncExitStack, asynccontextmanager
from unittest.mock import ANY

import anyio
import httpx2
import pytest
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import MCPDeprecationWarning, MCPError

from hopd.catalog.builds import Catalog
from hopd.drivers.container.rootfs import unpacked
from tests.support.daemon import IMAGE_DIR, daemon_at_work, run
from tests.support.internet import own_network
from tests.support.model_api import ModelApi, say, use
from tests.support.web import fetch, login_headers

TOOLS = {
    *("box_delegate", "fleet_apply", "box_wait", "box_stop", "box_diff", "box_new", "box_exec", "box_suspend"),
    *("box_resume", "box_fork", "box_attach", "box_rm", "session_start", "session_send", "session_list"),
    *("session_stop", "ask_answer", "surface_render", "read_resource"),
}


@asynccontextmanager
async def over_http(url, token, **options):
    async with httpx2.AsyncClient(headers={"Authorization": f"Bearer {token}"}, trust_env=False, timeout=120) as http:
        async with Client(streamable_http_client(url, http_client=http), cache=None, **options) as client:
            yield client


class Model:
    """Stands where a model would."""

    def __init__(self, client, notices=None):
        self.client, self.notices = client, notices

    async def text(self, tool, **arguments):
        result = await self.client.call_tool(tool, arguments)
        assert not result.is_error, result.content
        return result.content[0].text

    async def call(self, tool, **arguments):
        return json.loads(await self.text(tool, **arguments))

    async def error(self, tool, **arguments):
        result = await self.client.call_tool(tool, arguments)
        assert result.is_error
        return json.loads(result.content[0].text)["error"]

    async def read(self, uri):
        return json.loads((await self.client.read_resource(uri)).contents[0].text)

    @asynccontextmanager
    async def expecting_a_change_in(self, uri):
        if self.client.mode == "legacy":
            with warnings.catch_warnings(action="ignore", category=MCPDeprecationWarning):
                await self.client.subscribe_resource(uri)
            yield
            while await self.notices.receive() != uri:
                pass
        else:
            async with self.client.listen(resource_subscriptions=[uri]) as events:
                yield
                assert (await anext(events)).uri == uri


@asynccontextmanager
async def connected(person, transport, mode="auto"):
    async with AsyncExitStack() as stack:
        send, notices = (stack.enter_context(end) for end in anyio.create_memory_object_stream(1000))

        async def on_message(message):
            send.send_nowait(getattr(getattr(message, "params", None), "uri", None))

        options = {"mode": mode, "message_handler": on_message}
        if transport == "ssh":
            command, *words = person.argv("cli", "mcp")
            client = Client(StdioServerParameters(command=command, args=words), cache=None, **options)
        else:
            issued = person.json("token new orchestrator")
            client = over_http(issued["url"], issued["token"], **options)
        yield Model(await stack.enter_async_context(client), notices)


@pytest.mark.anyio
@pytest.mark.parametrize("mode", ["legacy", "auto"])
@pytest.mark.parametrize("transport", ["ssh", "http"])
async def test_a_fleet_is_run_and_watched(newcomer, transport, mode):
    async with connected(newcomer, transport, mode) as model:
        assert {tool.name for tool in (await model.client.list_tools()).tools} >= TOOLS
        assert "box_wait" in (await model.client.read_resource("hopbox://guide")).contents[0].text
        async with model.expecting_a_change_in("hopbox://asks"):
            (box,) = await model.call("box_delegate", task="box-guest ask Word > word; seq 30000", timeout=600)
        assert (await model.call("box_wait", box=box["id"]))["finished"] is False
        (ask,) = await model.read("hopbox://asks")
        log = f"hopbox://box/{box['id']}/log"
        async with model.expecting_a_change_in(log):
            await model.call("ask_answer", id=ask["id"], answer="bird")

        waited = await model.client.call_tool("box_wait", {"box": [box["name"]]})
        assert (
            json.loads(waited.content[0].text)["boxes"][0]["status"] == "done" and "untrusted" in waited.content[1].text
        )
        assert "+bird" in (await model.call("box_diff", box=box["name"]))["diff"]
        page = await model.read(log)
        assert 0 < page["next"] < 30000 and len(json.dumps(page)) < 70_000
        following = await model.call("read_resource", uri=f"{log}?from={page['next']}")
        assert following["events"][0] == {"seq": page["next"], "data": str(page["next"] + 1)}
        assert [it["state"] for it in await model.read("hopbox://fleet")] == ["archived"]
        with pytest.raises(MCPError, match="no resource"):
            await model.read("hopbox://nothing")


@pytest.mark.anyio
async def test_a_night_is_planned_and_read(newcomer):
    file = '[[task]]\nkey = "one"\ntask = "git init -q app; touch app/made"\nlabel = "night=1"'
    async with connected(newcomer, "ssh") as model:
        assert [(await model.call("tasks_apply", file=file))[0]["created"] for _ in range(2)] == [True, False]
        assert "no key 'chek'" in (await model.error("tasks_apply", file=f"{file}\nchek = 1"))["message"]
        await model.call("schedule_set", name="nightly", file=file, every="30d")
        assert [it["name"] for it in await model.read("hopbox://schedules")] == ["nightly"]
        await model.call("schedule_run", name="nightly")
        await model.call("schedule_rm", name="nightly")
        await model.call("box_delegate", task="true\nfalse", each=True, setup="true", labels={"night": "1"})
        assert (await model.call("box_wait", labels={"night": "1"}, timeout=120))["finished"]
        digest = await model.call("fleet_digest")
        assert (digest["ready"][0]["branch"], len(digest["ready"]), len(digest["failed"])) == ("hopd/one", 3, 1)
        await model.call("box_rm", labels={"night": "1"})
        assert await model.read("hopbox://fleet") == []


@pytest.mark.anyio
async def test_work_is_retried_read_and_brought_back_from_the_trash(newcomer):
    async with connected(newcomer, "ssh") as model:
        task = "echo try >> /wrk/tries; cp /wrk/tries report.md; test $(wc -l < report.md) = 2"
        await model.call("box_delegate", task=task, name="job", labels={"night": "1"})
        await model.call("box_wait", box="job")
        assert [box["name"] for box in await model.call("box_retry", labels={"night": "1"}, status="failed")] == ["job"]
        await model.call("box_wait", box="job")
        await model.call("box_rm", box="job")
        assert [box["name"] for box in await model.call("trash_list")] == ["job"]
        await model.call("trash_restore", box="job", name="back")

        attempts = await model.call("box_attempts", box="back")
        assert [(it["kind"], it["status"]) for it in attempts] == [("first", "failed"), ("retry", "done")]
        assert (await model.call("box_output", box="back", path="report.md", attempt=1))["text"] == "try\n"
        assert (await model.call("box_diff", box="back", stat=True))["diff"] == "+2 -0 report.md\n"
        assert "check has no command" in (await model.error("box_delegate", task="true", check=""))["message"]
        assert (await model.call("fleet_usage", by=["label:night"]))["rows"] == []


@pytest.mark.anyio
async def test_the_other_tools(newcomer, alice, api):
    newcomer.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
    async with connected(newcomer, "ssh") as model:
        wanted = [{"key": "one", "task": "echo 1 >> /wrk/count"}, {"key": "two", "task": "sleep 600"}]
        assert (await model.error("fleet_apply", boxes=[*wanted, {"key": "x", "image": "nope"}]))["code"] == "not_found"
        first, again = [await model.call("fleet_apply", boxes=wanted) for _ in range(2)]
        assert [(it["id"], it["created"]) for it in again] == [(it["id"], False) for it in first] and first[0][
            "created"
        ]
        assert (await model.call("box_stop", box=first[1]["id"]))["status"] == "cancelled"
        await model.call("box_wait", box=first[0]["id"])

        await model.call("box_new", box="base", image="claude", env={"WHO": "me"}, ttl="1h")
        assert (await model.call("box_suspend", box="base"))["state"] == "suspended"
        assert (await model.call("box_resume", box="base"))["state"] == "running"
        await model.call("box_fork", box="base", names=["copy"])
        done = await model.call("box_exec", box="copy", command="cat /wrk/count; echo $WHO >&2; sleep 600", timeout=2)
        assert done == {"output": "1\nme\n", "exit_code": 124, "truncated": False}
        assert (await model.call("box_exec", box="copy", command="pgrep -x sleep; seq 99999"))["truncated"]

        session = (await model.call("session_start", box="copy"))["session"]
        await model.call("session_send", session=session, text=str(api.script(say("hello"))))
        await model.call("box_wait", box="copy")
        assert "hello" in (await model.read(f"hopbox://session/{session}/events?from=1"))["events"][-1]["data"]
        await model.call("session_stop", session=session)
        assert [it["state"] for it in await model.call("session_list")] == ["stopped"]
        assert (await model.error("box_exec", box="copy", comand="true"))["code"] == "usage"

        async with connected(alice, "ssh") as other:
            assert (await other.error("box_exec", box=first[0]["id"], command="true"))["code"] == "not_found"
        assert await model.call("box_rm", box=["base", "copy"]) == {"removed": ["base", "copy"]}


@pytest.mark.anyio
async def test_a_surface_is_rendered_and_its_events_are_read(newcomer, daemon):
    headers, uri = login_headers(daemon, newcomer), "hopbox://surface/pick/events"
    async with connected(newcomer, "ssh") as model:
        assert list((await model.call("box_new", box="maker", ports=[80]))["ports"]) == ["80"]
        own = await model.call("surface_render", name="pick", html="<button>A</button>")
        assert (await model.call("surface_render", name="pick", html="B", box="maker"))["url"] != own["url"]
        async with model.expecting_a_change_in(uri):
            fetch(f"{own['url']}/events", "POST", headers, data={"data": '{"id": "a"}'})
        event = {"seq": 0, "data": '{"id": "a"}', "at": ANY, "version": 1}
        assert await model.read(uri) == {"events": [event], "next": 1, "truncated": False, "version": 1, "problems": []}
        assert (await model.read(f"{uri}?from=1"))["events"] == (await model.read(f"{uri}?box=maker"))["events"] == []


@pytest.mark.anyio
async def test_an_attached_box_has_its_own_server_and_token(newcomer):
    async with connected(newcomer, "ssh") as model:
        await model.call("box_new", box="lent")
        lent = await model.call("box_attach", box="lent")
    async with over_http(lent["mcpUrl"], lent["token"]) as client:
        box = Model(client)
        await box.text("write_file", path="src/a.py", content="x = 1\nx = 1\n")
        assert "exists" in (await box.error("write_file", path="src/a.py", content=""))["message"]
        edit = {"path": "src/a.py", "old_string": "1", "new_string": "2"}
        assert "2 times" in (await box.error("edit_file", **edit))["message"]
        await box.text("edit_file", **edit, replace_all=True)
        assert await box.text("read_file", path="src/a.py", offset=1) == "     2\tx = 2\n"
        assert (await box.text("ls", path="src"), await box.text("glob", pattern="**/*.py")) == ("a.py\n", "src/a.py\n")
        assert (await box.text("grep", pattern="= [2]", path="src")).startswith("src/a.py:1:x = 2\n")
        assert (await box.call("execute", command="hostname"))["output"] == "lent\n"
    assert ".mcp.json" in newcomer.cli("attach lent").ok()


def test_a_token_opens_only_its_own_url_and_only_until_it_is_revoked(newcomer, daemon):
    newcomer.cli("new lent").ok()
    fleet, box = newcomer.json("token new laptop"), newcomer.json("attach lent")

    def refused(url, token):
        return (
            httpx2.post(url, headers={"Authorization": f"Bearer {token}"}, json={}, trust_env=False).status_code == 401
        )

    assert not refused(fleet["url"], fleet["token"]) and not refused(box["mcpUrl"], box["token"])
    assert refused(fleet["url"], box["token"]) and refused(box["mcpUrl"], fleet["token"]) and refused(fleet["url"], "x")
    assert fleet["token"].encode() not in daemon.stored_bytes() and "laptop" in newcomer.cli("token ls").ok()
    newcomer.cli("token rm laptop").ok()
    assert refused(fleet["url"], fleet["token"])


def test_the_real_claude_code_orchestrates(tmp_path):
    """It runs on the host here, so it gets an empty environment, its own home, and only loopback."""
    catalog = Catalog(IMAGE_DIR)
    claude = unpacked(catalog.require(catalog.recipe("claude-code"))) / "opt/claude-code-linux-x64/claude"
    with own_network(), ModelApi() as api, daemon_at_work(api.url, "--driver", "container") as daemon:
        person = daemon.start().person("alice")
        command, *words = person.argv("cli", "mcp")
        servers = json.dumps({"mcpServers": {"hopd": {"command": command, "args": words}}})
        script = api.script(
            use("mcp__hopd__box_delegate", task="echo $((6 * 7))", name="sum"),
            use("mcp__hopd__box_new", box="slow"),
            # The CLI looks for silent calls every 30 seconds, so this one has to outlast that.
            use("mcp__hopd__box_exec", box="slow", command="sleep 33; seq 100000"),
            use("mcp__hopd__box_wait", box="sum"),
            lambda request: say(request.tool_results[-1]),
        )
        env = {
            "HOME": str(tmp_path),
            "PATH": "/usr/bin:/bin",
            "ANTHROPIC_BASE_URL": api.url,
            "ANTHROPIC_API_KEY": "made-up",
        }
        env |= {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "CLAUDE_CODE_MCP_TOOL_IDLE_TIMEOUT": "20000"}
        options = (f"--mcp-config={servers}", "--allowedTools=mcp__hopd", "--permission-mode=dontAsk", "--tools=")
        assert '"result": "42"' in run(claude, "-p", *options, stdin=str(script), env=env, cwd=tmp_path).ok()
        page = script.requests[-1].tool_results[-2]
        assert '{"output": "1\\n2\\n' in page and '"truncated": true' in page and 29_000 < len(page) <= 30_000


@pytest.mark.anyio
async def test_tools_say_what_they_do_and_an_unknown_one_is_an_error_of_the_protocol(newcomer):
    async with connected(newcomer, "ssh") as model:
        tools = (await model.client.list_tools()).tools
        hints = {tool.name: (tool.annotations.read_only_hint, tool.annotations.destructive_hint) for tool in tools}
        assert [hints[name] for name in ("box_diff", "box_new", "box_rm")] == [
            (True, False),
            (False, False),
            (False, True),
        ]
        with pytest.raises(MCPError, match="did you mean box_new"):
            await model.client.call_tool("box_neww", {})


def test_a_page_of_another_origin_cannot_call_it(newcomer, daemon):
    token = {"Authorization": f"Bearer {newcomer.json('token new client')['token']}"}

    def status(**headers):
        return fetch(f"{daemon.url}/mcp", "POST", token | headers, json={}).status_code

    assert status(Origin="http://evil.example") == status(Origin="null") == 403
    assert status(Origin=daemon.url) == status() != 403


@pytest.mark.anyio
async def test_a_command_that_a_containers_suspension_kills_is_not_said_to_have_exited(own_daemon):
    me = own_daemon("--driver", "container").start().person("owner")
    me.cli("new box").ok()

    def suspend_once_it_runs():
        me.eventually(lambda: me.ssh("box", "pgrep -x sleep").status == 0, "the command begin")
        me.cli("suspend box").ok()

    async with connected(me, "ssh") as model, anyio.create_task_group() as group:
        group.start_soon(anyio.to_thread.run_sync, suspend_once_it_runs)
        error = await model.error("box_exec", box="box", command="sleep 600")
    assert error["code"] == "unavailable" and error["hint"] in ("try again", "run it again")
