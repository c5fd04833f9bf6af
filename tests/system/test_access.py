"""Every command, tool, resource and route, aimed at one user's things: by another, with no credential, and from a box.

The tables are checked against the doors themselves, so a new way in fails here until it has a row.
"""

import json
import re
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from hopd.doors import usage
from hopd.doors.cli.dispatch import app
from hopd.doors.guest import requests
from hopd.doors.mcp import attached, resources, tools
from hopd.doors.web.dashboard import dashboard
from tests.support import stand_in
from tests.support.archives import tar_of
from tests.support.daemon import daemon_at_work
from tests.support.internet import OWN, own_network
from tests.support.web import fetch, first_live_message, login_headers

MARK = "belongs-to-the-victim"
HIDDEN, DENIED, OWN_ONLY = "not_found", "refused", None
FORKS = '[[task]]\nkey = "copy"\ntask = "true"\nfork = "{box}"'
COMMANDS = {
    HIDDEN: """show {box}; rm {box}; suspend {box}; resume {box}; restart {box}; extend {box} --ttl 1; move {box} there
        fork {box} copy; snapshot save {box} copy; snapshot rm prize; new copy --snapshot prize
        delegate --fork {box} true; wait {box}; diff {done}; log {box}; stop {box}; continue {box}; answer {ask} yes
        session start {box}; session send {session} hi; session log {session}; session stop {session}; attach {box}
        egress show {box}; egress set {box} open; expose {box} 81; unexpose {box} 80; unpublish prize --box {box}
        secret rm PRIZE; home rm; token rm prize; key rm {key}; notify show; notify test; notify rm
        trace {box}; schedule run prize; schedule rm prize; rm --label prize=1; stop --label prize=1; apply
        image save {box} copy; image rm prize; new copy --image prize
        wait --label prize=1; schedule set copy --every 1d; delegate --snapshot prize true""",
    DENIED: "user add victim; user ls; user rm victim --purge; user quota victim --boxes 0; audit; key add; "
    "image pull copy x --shared; image build copy --shared",
    OWN_ONLY: """ps; asks; images; drivers; whoami; surfaces; secret ls; snapshot ls; session ls; token ls; key ls; mcp
        home ls; home set; version; digest; schedule ls
        secret set PRIZE; token new other; login; logout; notify set http://11.0.0.1/""",
}
TOOLS = {
    HIDDEN: {
        **{
            f"box_{verb}": {"box": "{box}"}
            for verb in ("wait", "stop", "continue", "suspend", "resume", "attach", "rm")
        },
        "box_diff": {"box": "{done}"},
        "tasks_apply": {"file": FORKS},
        "schedule_set": {"name": "copy", "file": FORKS, "every": "1d"},
        "image_save": {"box": "{box}", "name": "copy"},
        "image_rm": {"name": "prize"},
        "schedule_run": {"name": "prize"},
        "schedule_rm": {"name": "prize"},
        "session_start": {"box": "{box}"},
        "box_delegate": {"task": "true", "fork": "{box}"},
        "box_new": {"box": "copy", "snapshot": "prize"},
        "box_exec": {"box": "{box}", "command": "true"},
        "box_fork": {"box": "{box}", "names": ["copy"]},
        "session_send": {"session": "{session}", "text": "hi"},
        "session_stop": {"session": "{session}"},
        "ask_answer": {"id": "{ask}", "answer": "yes"},
        "surface_render": {"name": "prize", "html": "defaced", "box": "{box}"},
        "read_resource": {"uri": "hopbox://box/{box}/log"},
    },
    DENIED: {"image_pull": {"name": "base", "reference": "x"}, "image_build": {"name": "base", "repo": "/wrk/x"}},
    OWN_ONLY: {"fleet_apply": {"boxes": []}, "session_list": {}, "fleet_digest": {}},
}
RESOURCES = {
    HIDDEN: (
        "hopbox://box/{box}/log",
        "hopbox://box/{box}/trace",
        "hopbox://session/{session}/events",
        "hopbox://surface/prize/events?box={box}",
    ),
    OWN_ONLY: tuple(f"hopbox://{it}" for it in ("fleet", "asks", "guide", "home", "version", "schedules", "images")),
}
# The statuses for another user, and for no credential.
ROUTES = {
    (404, 401): """GET /asks/{ask}; GET /boxes/{box}; GET /boxes/{box}/diff; GET /boxes/{box}/patch; GET /apps/{app}
        GET /surfaces/{surface}; GET /surfaces/{surface}/content; POST /surfaces/{surface}/events
        POST /asks/{ask}/answer; POST /boxes/{box}/sessions; POST /boxes/{box}/stop; POST /sessions/{session}/turns""",
    (200, 401): "GET /; GET /surfaces",
    (403, 401): "GET /metrics",
    (409, 409): "GET /login/{link}; POST /login/{link}",
    (200, 200): "GET /healthz; GET /static/{name}",
    (303, 303): "POST /logout",
}
# What a box may ask of the daemon, with the victim's ids wherever there is room for one.
CALLS = {
    "agent.follow": {"run": "{run}", "raw": True},
    "agent.stop": {"run": "{run}"},
    "ask": {"question": "Mine?", "kind": "text", "options": [], "timeout": None, "run": "{run}", "id": "{ask}"},
    "ask.collect": {"id": "{ask}"},
    "surface": {"name": "prize", "kind": "html", "content": "ZGVmYWNlZA=="},
    "surface.events": {"name": "prize", "start": 0, "wait": False},
    "status": {"status": "done", "message": "defaced"},
    "info": {"as_json": True},
    "explain": {"host": "prize.test"},
    "environment": {},
}
NAME_NOTHING = {"agent.start", "session.start", "connect", "resolve", "drive", "gateway"}
CALLER = """
import json, sys
sys.path.insert(0, "/run/box-guest")
from box_guest.commands.calls import call
for op, fields in json.load(sys.stdin):
    try:
        print(op, call(op, **fields), flush=True)
    except Exception as error:
        print(op, error, flush=True)
"""


def rows(table):
    return [(row.strip(), expected) for expected, text in table.items() for row in re.split("[;\n]", text)]


@pytest.fixture(scope="module")
def world():
    with ExitStack() as stack:
        stack.enter_context(own_network())
        flags = ("--driver", "container", "--ssh-listen", "0.0.0.0:2222", "--http-listen", "0.0.0.0:8422")
        daemon = stack.enter_context(
            daemon_at_work("http://127.0.0.1:1", *flags, "--public-url", "http://localhost:8422")
        )
        daemon.start().env["HOPD_SSH_LISTEN"] = "127.0.0.1:2222"
        victim, other = daemon.person("victim"), daemon.person("other")
        victim.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
        victim.set_secret("PRIZE", "hidden value")
        script = f"echo {MARK}; box-guest surface prize {MARK}; echo $HOPBOX_RUN > run; box-guest ask {MARK}"
        stand_in.install(victim, script, "prize:claude")
        victim.cli("home set", stdin=tar_of({MARK: MARK})).ok()
        session = victim.cli("session start prize", MARK).ok().strip()
        ask = victim.await_ask(MARK)
        for command in (
            "snapshot save prize prize",
            f"delegate --name done --label prize=1 echo {MARK} > file",
            "wait done",
        ):
            victim.cli(command).ok()
        victim.cli("schedule set prize --every 1d", stdin=f'[[task]]\nkey = "{MARK}"\ntask = "true"').ok()
        victim.cli("image build prize", stdin=tar_of({"Dockerfile": "FROM scratch\nCOPY . /"})).ok()
        victim.cli("rm image-builder").ok()
        victim.cli(f"notify set http://11.0.0.1/{MARK}").ok()
        ids = {
            "box": victim.box("prize")["id"],
            "done": victim.box("done")["id"],
            "ask": ask["id"],
            "session": session,
            "run": victim.ssh("prize", "cat run").ok().strip(),
            "surface": victim.json("surfaces")[0]["id"],
            "app": victim.json("expose prize 80")["url"].split("//")[1].split(".")[0],
            "key": victim.json("whoami")["keys"][0],
            "link": "guessed",
            "name": "style.css",
        }
        token, login = victim.json("token new prize")["token"], login_headers(daemon, victim)
        fetch(f"{daemon.url}/surfaces/{ids['surface']}/events", "POST", login, data={"data": f'"{MARK}"'})

        def holdings():
            commands = ("ps", "asks", "show prize", "surfaces", "secret ls", "token ls", "session ls", "snapshot ls")
            return [
                *map(victim.json, (*commands, "key ls", "notify show", "schedule ls", "images")),
                fetch(daemon.url, headers=login).status_code,
            ]

        def fill(value):
            return json.loads(re.sub(r"\{(\w+)\}", lambda found: ids[found[1]], json.dumps(value)))

        before = holdings()
        yield SimpleNamespace(daemon=daemon, victim=victim, other=other, fill=fill, token=token)
        assert holdings() == before


def call_mcp(world, token, method, params, path="/mcp"):
    """The status, and the JSON-RPC reply."""
    url, headers = world.daemon.url + path, {"Accept": "application/json, text/event-stream"}
    headers |= {"Authorization": f"Bearer {token}"} if token else {}
    greeting = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    opened = fetch(url, "POST", headers, json={"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": greeting})
    headers["Mcp-Session-Id"] = opened.headers.get("mcp-session-id", "none")
    fetch(url, "POST", headers, json={"jsonrpc": "2.0", "method": "notifications/initialized"})
    reply = fetch(
        url, "POST", headers, json={"jsonrpc": "2.0", "id": 2, "method": method, "params": world.fill(params)}
    )
    assert MARK not in reply.text
    return reply.status_code, reply.text


def test_the_tables_cover_every_way_in():
    for path, _ in usage.commands(app):
        assert any(f"{row} ".startswith(f"{path} ") for row, _ in rows(COMMANDS)), path
    assert {tool.name for tool in tools.TOOLS.describe().tools} == {name for table in TOOLS.values() for name in table}
    offered = [it.uri for it in resources.FIXED] + [it.uri_template for it in resources.TEMPLATES]
    assert {uri.split("/")[2] for uri in offered} == {uri.split("/")[2] for uris in RESOURCES.values() for uri in uris}
    served = {
        f"{method} {route.path}" for route in dashboard(None).routes for method in getattr(route, "methods", ["GET"])
    }
    assert {row for row in served if not row.startswith("HEAD")} == {row for row, _ in rows(ROUTES)}
    assert set(requests.REQUEST.json_schema()["discriminator"]["mapping"]) == CALLS.keys() | NAME_NOTHING


def test_commands(world):
    stranger, key = world.daemon.stranger("stranger"), world.victim.key.with_suffix(".key.pub").read_text()
    inputs = {"user add": key, "key add": key, "secret set": key, "home set": tar_of({"file": "mine"})}
    inputs |= dict.fromkeys(("apply", "schedule set"), world.fill(FORKS))
    for row, expected in rows(COMMANDS):
        command = world.fill(row)
        result = world.other.cli(command, stdin=inputs.get(" ".join(row.split()[:2]), ""))
        assert result.status in {HIDDEN: (3, 125), DENIED: (4,), OWN_ONLY: (0,)}[expected], (row, result)
        assert MARK not in result.out + result.err and (expected or "prize" not in result.out), row
        assert "Permission denied" in stranger.cli(command).err
    theirs = json.dumps({"box": world.fill("{box}"), "argv": ["echo", MARK]})
    assert world.other.cli("sdk-exec", stdin=f"{theirs}\n").out == ""
    assert world.victim.cli("sdk-exec", stdin=f"{theirs}\n").out == f"{MARK}\n"
    assert "no box" in world.other.ssh(world.fill("{box}"), "true").err
    assert "Permission denied" in stranger.ssh("prize", "true").err


def test_tools_and_resources(world):
    token = world.other.json("token new mcp")["token"]
    world.other.cli("new lent").ok()
    lent = world.other.json("attach lent")["token"]
    calls = [
        *(("tools/call", {"name": name, "arguments": it}, code) for code in TOOLS for name, it in TOOLS[code].items()),
        *(
            (method, {"uri": uri}, code)
            for code in RESOURCES
            for uri in RESOURCES[code]
            for method in ("resources/read", "resources/subscribe")
        ),
    ]
    for method, params, expected in calls:
        status, text = call_mcp(world, token, method, params)
        assert status == 200 and (HIDDEN in text) == (expected == HIDDEN), (params, text)
        assert [call_mcp(world, it, method, params)[0] for it in (None, lent)] == [401, 401]
    for tool in attached.TOOLS.describe().tools:
        params = {"name": tool.name, "arguments": dict.fromkeys(tool.input_schema.get("required", ()), "x")}
        assert [call_mcp(world, it, "tools/call", params, attached.PATH)[0] for it in (None, token)] == [401, 401]
        params["arguments"]["box"] = "{box}"
        assert "Extra inputs" in call_mcp(world, lent, "tools/call", params, attached.PATH)[1]


def test_routes(world):
    daemon, origin = world.daemon, {"Origin": world.daemon.url}
    token = {"Authorization": f"Bearer {world.other.json('token new web')['token']}"}
    for row, expected in rows(ROUTES):
        method, path = world.fill(row).split()
        form = {"data": {"text": "yes", "data": "1"}} if method == "POST" else {}
        replies = [
            fetch(daemon.url + path, method, it, **form) for it in (login_headers(daemon, world.other) | token, origin)
        ]
        assert tuple(it.status_code for it in replies) == expected and not any(MARK in it.text for it in replies), row
    app_url = world.fill("http://{app}.localhost:8422/")
    assert [fetch(app_url, headers=it).status_code for it in (token, {})] == [404, 401]


def test_live_pages(world):
    for row, expected in rows(ROUTES):
        method, path = world.fill(row).split()
        if method == "GET" and expected == (404, 401):
            theirs = login_headers(world.daemon, world.victim) | {"Origin": "http://app.localhost:8422"}
            for headers in (login_headers(world.daemon, world.other), {"Origin": world.daemon.url}, theirs):
                assert first_live_message(world.daemon, path, headers) is None, row
    assert MARK in first_live_message(world.daemon, "/", login_headers(world.daemon, world.victim))


def test_from_inside_a_box(world):
    world.other.cli("new inside --egress open").ok()
    world.other.ssh("inside", "cat > caller.py", stdin=CALLER).ok()
    others = {path for path, _ in usage.commands(app)} | {name for table in TOOLS.values() for name in table}
    calls = [*CALLS.items(), *((name, {}) for name in sorted(others))]
    calls = [(op, fields | {"box": "{box}", "box_id": "{box}"}) for op, fields in calls]
    printed = world.other.ssh("inside", "python3 caller.py", stdin=json.dumps(world.fill(calls))).ok()
    assert MARK not in printed and '"name": "inside"' in printed
    assert printed.count("the request is not valid") == len(others)
    # Even with the victim's own token, a box has no way to a door.
    for host in (OWN, "localhost", "127.0.0.1", "0.0.0.0"):
        curl = f"curl -sf -H 'Authorization: Bearer {world.token}' http://{host}:8422/healthz"
        assert world.other.ssh("inside", f"{curl} || head -c 4 </dev/tcp/{host}/2222").out == ""
    assert fetch(f"{world.daemon.url}/healthz").status_code == 200
