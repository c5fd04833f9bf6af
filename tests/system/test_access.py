"""Every command, tool, resource and route, aimed at one user's things: by another, with no credential, from a box, and
under each kind of scope that the same user can hand out.

The tables are checked against the doors themselves, so a new way in fails here until it has a row and a class.
"""

import json
import re
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from hopd.api.table import OPERATIONS
from hopd.doors.e2b import control
from hopd.doors.e2b.door import E2bDoor
from hopd.doors.guest import requests
from hopd.doors.mcp import attached, resources, tools
from hopd.doors.operations.account import BOX_MCP_PATH
from hopd.doors.web.dashboard import dashboard
from tests.support import stand_in
from tests.support.archives import tar_of
from tests.support.daemon import daemon_at_work
from tests.support.http_api import as_http, client_for
from tests.support.internet import OWN, own_network
from tests.support.web import fetch, first_live_message, login_headers

GREETING = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
MARK = "belongs-to-the-victim"
HIDDEN, DENIED, OWN_ONLY = "not_found", "refused", None
FORKS = '[[task]]\nkey = "copy"\ntask = "true"\nfork = "{box}"'
COMMANDS = {
    HIDDEN: """show {box}; rm {box}; suspend {box}; resume {box}; restart {box}; extend {box} --ttl 1; move {box} there
        fork {box} copy; snapshot save {box} copy; snapshot rm prize; new copy --snapshot prize
        delegate --fork {box} true; wait {box}; diff {done}; push {done}
        log {box}; stop {box}; continue {box}; answer {ask} yes
        session start {box}; session send {session} hi; session log {session}; session stop {session}; attach {box}
        egress show {box}; egress set {box} open; expose {box} 81; unexpose {box} 80; unpublish prize --box {box}
        secret rm PRIZE; home rm; token rm prize; key rm {key}; notify show; notify test; notify rm
        forge rm 11.0.0.1:81; merge {done} --name copy; delegate --after {done} true; push --label prize=1
        continue --label prize=1; review {done}; endpoint rm prize; endpoint test prize
        say {box} hi; steps {done}; rewind {done} 0; conversation {box}
        trace {box}; schedule run prize; schedule rm prize; rm --label prize=1
        schedule show prize; schedule pause prize; schedule resume prize; stop --label prize=1; apply
        project show prize; project refresh prize; project rm prize; project set copy; new copy --project prize
        delegate --project prize true
        image save {box} copy; image rm prize; new copy --image prize
        wait --label prize=1; schedule set copy --every 1d; delegate --snapshot prize true
        retry {done}; retry --label prize=1; output {done} file; trash restore {binned}; trash empty {binned}
        cap set 1 --per day --token prize; cap rm --project prize""",
    DENIED: "user add victim; user ls; user rm victim --purge; user quota victim --boxes 0; audit; key add; "
    "image pull copy x --shared; image build copy --shared; usage --by user; "
    "cap set 1 --per day --user victim; cap rm --user victim",
    OWN_ONLY: """ps; asks; images; drivers; whoami; surfaces; secret ls; snapshot ls; session ls; token ls; key ls; mcp
        home ls; home set; version; digest; project ls; schedule ls; trash ls; trash empty; usage --by box
        cap set 1000 --per month; cap ls; forge ls; forge set 11.0.0.1:82 --kind gitea
        endpoint ls; endpoint set other http://11.0.0.1:82 --api openai
        secret set PRIZE; token new other; e2b; login; logout; notify set http://11.0.0.1/""",
}
TOOLS = {
    HIDDEN: {
        "forge_rm": {"host": "11.0.0.1:81"},
        **{
            f"box_{verb}": {"box": "{box}"}
            for verb in ("wait", "stop", "continue", "suspend", "resume", "attach", "rm", "push")
        },
        **{f"box_{verb}": {"box": "{done}"} for verb in ("diff", "attempts", "retry")},
        "box_review": {"box": "{done}"},
        "box_say": {"box": "{box}", "text": "hi"},
        "box_steps": {"box": "{done}"},
        "box_rewind": {"box": "{done}", "step": 0},
        "box_merge": {"box": "{done}", "name": "copy"},
        "box_output": {"box": "{done}", "path": "file"},
        "trash_restore": {"box": "{binned}"},
        "tasks_apply": {"file": FORKS},
        "schedule_set": {"name": "copy", "file": FORKS, "every": "1d"},
        "image_save": {"box": "{box}", "name": "copy"},
        "image_rm": {"name": "prize"},
        "schedule_run": {"name": "prize"},
        **{f"schedule_{action}": {"name": "prize"} for action in ("rm", "show", "pause", "resume")},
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
    OWN_ONLY: {
        "fleet_apply": {"boxes": []},
        **{name: {} for name in ("session_list", "fleet_digest", "fleet_usage", "trash_list")},
        **{name: {} for name in ("project_list", "forge_list", "endpoint_list")},
    },
}
# The operations that are no commands. Each is hidden from another user. A quick test covers `events`.
ONLY_FOR_PROGRAMS = {
    "exec": {"method": "POST", "url": "/boxes/{box}/exec", "json": {"command": "true"}},
    "publish": {"method": "PUT", "url": "/surfaces/prize", "json": {"html": "defaced", "box": "{box}"}},
    "surface events": {"method": "GET", "url": "/surfaces/prize/events?box={box}"},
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
        POST /asks/{ask}/answer; POST /boxes/{box}/sessions; POST /boxes/{box}/stop; POST /sessions/{session}/turns
        GET /boxes/{box}/trace; GET /boxes/{box}/lines; GET /boxes/{box}/removal; POST /boxes/{box}/remove
        POST /boxes/{box}/follow-up; POST /boxes/{box}/continue; POST /boxes/{box}/review; POST /boxes/{box}/push
        POST /boxes/{box}/fork; POST /boxes/{box}/suspend; POST /sessions/{session}/cancel; POST /sessions/{session}/end
        GET /batches/{batch}; GET /batches/{batch}/removal; POST /batches/{batch}/stop; POST /batches/{batch}/remove
        POST /schedules/{name}/run; POST /tasks; POST /boxes/{box}/retry; POST /boxes/{box}/say
        POST /boxes/{box}/rewind; GET /boxes/{box}/steps; GET /boxes/{box}/conversation
        GET /boxes/{box}/outputs; GET /boxes/{box}/output; GET /boxes/{box}/output/content; POST /boxes/{box}/resume
        GET /boxes/{box}/output/download; GET /projects/{name}; POST /projects/{name}/refresh; GET /schedules/{name}
        POST /schedules/{name}/pause; POST /schedules/{name}/resume; POST /merge; POST /pull-requests
        POST /trash/{trashed}/restore; POST /trash/{trashed}/purge; POST /surfaces/{surface}/problems""",
    (409, 401): "POST /trash/undo",
    (200, 401): "GET /; GET /surfaces; GET /new; GET /schedules; GET /projects; GET /trash; GET /spending",
    (403, 401): "GET /metrics",
    (409, 409): "GET /login/{link}; POST /login/{link}",
    (200, 200): "GET /healthz; GET /static/{file}",
    (303, 303): "POST /logout",
}
E2B_ROUTES = {
    HIDDEN: """GET /sandboxes/{sandbox}; GET /sandboxes/{sandbox}/metrics; GET /templates/aliases/{template:path}
        DELETE /sandboxes/{sandbox}; DELETE /templates/{template}; POST /sandboxes; POST /v2/sandboxes
        POST /sandboxes/{sandbox}/connect; POST /v2/sandboxes/{sandbox}/connect; POST /sandboxes/{sandbox}/resume
        POST /sandboxes/{sandbox}/pause; POST /sandboxes/{sandbox}/timeout; POST /sandboxes/{sandbox}/fork
        POST /sandboxes/{sandbox}/snapshots; PUT /sandboxes/{sandbox}/network
        PUT /sandboxes/{sandbox}/paused-retention""",
    OWN_ONLY: "GET /sandboxes; GET /v2/sandboxes; GET /snapshots",
}
# The class of each command, tool and resource. A command is in the class of the longest start of it that is listed.
CLASSES = {
    "look": """ps; show; log; trace; diff; wait; asks; digest; surfaces; images; drivers; version; mcp; egress show
        session ls; session log; snapshot ls; box_wait; box_diff; session_list; fleet_digest; read_resource
        hopbox://box; hopbox://session; hopbox://fleet; hopbox://asks; hopbox://guide
        hopbox://version; hopbox://images; output; trash ls; usage; box_attempts; box_output; trash_list
        fleet_usage; project ls; project show; project_list; steps; box_steps; conversation""",
    "run": """new; rm; suspend; resume; restart; extend; move; fork; delegate; apply; stop; continue; answer; expose
        unexpose; egress set; session start; session send; session stop; box_new; box_exec; box_suspend; box_resume
        box_fork; box_rm; box_delegate; box_stop; box_continue; fleet_apply; tasks_apply; session_start; session_send
        session_stop; ask_answer; push; box_push; retry; box_retry; trash restore; trash_restore; exec
        merge; box_merge; review; box_review; say; box_say; rewind; box_rewind""",
    "keep": "snapshot save; snapshot rm; unpublish; surface_render; hopbox://surface; publish; surface events",
    "account": """attach; e2b; token new; token ls; token rm; key add; key ls; key rm; secret set; secret ls; secret rm
        forge set; forge ls; forge rm; forge_list; forge_rm
        endpoint set; endpoint ls; endpoint rm; endpoint test; endpoint_list
        home set; home ls; home rm; notify set; notify show; notify test; notify rm; login; logout; whoami
        schedule set; schedule ls; schedule run; schedule rm; image pull; image build; image save; image rm
        user add; user ls; user rm; user quota; audit; box_attach; image_pull; image_build; image_save; image_rm
        schedule show; schedule pause; schedule resume; schedule_show; schedule_pause; schedule_resume
        schedule_set; schedule_run; schedule_rm; hopbox://home; hopbox://schedules; trash empty
        cap set; cap ls; cap rm; project set; project refresh; project rm""",
}
# For each scope: how the victim hands it out, the classes that it allows, and whether it reaches the victim's boxes.
SCOPES = {
    "label": ("--label prize=2", {"look", "run", "keep"}, False),
    "workspace": ("-w elsewhere", {"look", "run", "keep"}, False),
    "read-only": ("--read-only", {"look"}, True),
    "timed": ("--ttl 1d", {"look", "run", "keep"}, True),
    "parent": (None, {"look", "run"}, False),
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
    "fleet": {},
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


def class_of(name):
    (found,) = (kind for start, kind in rows(CLASSES) if re.match(rf"{start}\b(?!_)", name))
    return found


def outcomes_for(scope, name, for_another_user):
    """None if it is not to be tried, since it would rightly change the victim's things."""
    _, classes, reaches = SCOPES[scope]
    if "--by user" in name:
        return {DENIED}
    if class_of(name) not in classes:
        return {DENIED} if reaches or for_another_user is OWN_ONLY else {DENIED, HIDDEN}
    if reaches and "steps" in name:  # The victim has run only commands, which have no steps or conversation.
        return {DENIED}
    if reaches and "conversation" in name:
        return {HIDDEN}
    if reaches:
        return {OWN_ONLY} if class_of(name) == "look" and "wait" not in name else None
    if "--image prize" in name:  # Images are the whole account's, as the docs say.
        return None
    return {DENIED} if "--snapshot" in name and scope == "parent" else {for_another_user}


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
        victim.cli("forge set 11.0.0.1:81 --kind gitea", stdin="made-up-token").ok()
        victim.cli("endpoint set prize http://11.0.0.1:81 --api openai", stdin="made-up-key").ok()
        script = f"echo {MARK}; box-guest surface prize {MARK}; echo $HOPBOX_RUN > run; box-guest ask {MARK}"
        stand_in.install(victim, script, "prize:claude")
        victim.cli("home set", stdin=tar_of({MARK: MARK})).ok()
        session = victim.cli("session start prize", MARK).ok().strip()
        ask = victim.await_ask(MARK)
        for command in (
            "snapshot save prize prize",
            "snapshot save prize saved",
            f"delegate --name done --label prize=1 echo {MARK} > file",
            "wait done",
            f"delegate --name done --copies 2 echo {MARK}",
            "wait done-1 done-2",
        ):
            victim.cli(command).ok()
        victim.cli("schedule set prize --every 1d", stdin=f'[[task]]\nkey = "{MARK}"\ntask = "true"').ok()
        victim.cli("project set prize", stdin=f'setup = "echo {MARK}"').ok()
        victim.cli("image build prize", stdin=tar_of({"Dockerfile": "FROM scratch\nCOPY . /"})).ok()
        victim.cli("rm --purge image-builder").ok()
        binned = victim.json("new", MARK, "--label prize=1")["id"]
        victim.cli("rm", binned).ok()
        victim.cli(f"notify set http://11.0.0.1/{MARK}").ok()
        victim.cli("cap set 1000 --per day --project prize").ok()
        victim.cli("new parent --spawn 5").ok()
        tokens = {name: victim.json("token new", name, it[0])["token"] for name, it in SCOPES.items() if it[0]}
        key = {"X-API-KEY": tokens["timed"]}
        sandbox = fetch(f"{daemon.url}/e2b/sandboxes", "POST", key, json={"metadata": {"mark": MARK}, "timeout": 9999})
        ids = {
            "sandbox": sandbox.json()["sandboxID"],
            "template": "saved",
            "box": victim.box("prize")["id"],
            "binned": binned,
            "trashed": binned,
            "done": victim.box("done")["id"],
            "ask": ask["id"],
            "session": session,
            "run": victim.ssh("prize", "cat run").ok().strip(),
            "surface": victim.json("surfaces")[0]["id"],
            "app": victim.json("expose prize 80")["url"].split("//")[1].split(".")[0],
            "key": victim.json("whoami")["keys"][0],
            "link": "guessed",
            "name": "prize",
            "file": "style.css",
            "batch": victim.json("show done-1")["batch"],
        }
        token, login = victim.json("token new prize")["token"], login_headers(daemon, victim)
        fetch(f"{daemon.url}/surfaces/{ids['surface']}/events", "POST", login, data={"data": f'"{MARK}"'})

        def holdings():
            commands = ("ps", "asks", "show prize", "surfaces", "secret ls", "token ls", "session ls", "snapshot ls")
            settings = ("key ls", "notify show", "schedule ls", "images", "cap ls", "project ls", "forge ls")
            return [
                *map(victim.json, (*commands, *settings, "endpoint ls")),
                [box["id"] for box in victim.json("trash ls")],
                fetch(daemon.url, headers=login).status_code,
            ]

        def fill(value):
            return json.loads(re.sub(r"\{(\w+)(:path)?\}", lambda found: ids[found[1]], json.dumps(value)))

        before = holdings()
        yield SimpleNamespace(daemon=daemon, victim=victim, other=other, fill=fill, token=token, tokens=tokens)
        assert holdings() == before


def call_mcp(world, token, method, params, path="/mcp"):
    """The status, and the JSON-RPC reply."""
    url, headers = world.daemon.url + path, {"Accept": "application/json, text/event-stream"}
    headers |= {"Authorization": f"Bearer {token}"} if token else {}
    opened = fetch(url, "POST", headers, json={"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": GREETING})
    headers["Mcp-Session-Id"] = opened.headers.get("mcp-session-id", "none")
    fetch(url, "POST", headers, json={"jsonrpc": "2.0", "method": "notifications/initialized"})
    reply = fetch(
        url, "POST", headers, json={"jsonrpc": "2.0", "id": 2, "method": method, "params": world.fill(params)}
    )
    assert MARK not in reply.text or token in (world.tokens["read-only"], world.tokens["timed"])
    return reply.status_code, reply.text


def mcp_calls():
    """Each with its name, and what another user gets."""
    return [
        *(
            (name, "tools/call", {"name": name, "arguments": it}, code)
            for code in TOOLS
            for name, it in TOOLS[code].items()
        ),
        *(
            (uri, method, {"uri": uri}, code)
            for code in RESOURCES
            for uri in RESOURCES[code]
            for method in ("resources/read", "resources/subscribe")
        ),
    ]


def outcome_of(reply):
    return next((code for code in (HIDDEN, DENIED) if re.search(rf'"code\\*": ?\\*"{code}', reply)), OWN_ONLY)


def inputs(world, row):
    key = world.victim.key.with_suffix(".key.pub").read_text()
    given = {"user add": key, "key add": key, "secret set": key, "home set": tar_of({"file": "mine"})}
    given["project set"] = world.fill('fork = "{box}"')
    given["forge set"] = "made-up-token"
    return (given | dict.fromkeys(("apply", "schedule set"), world.fill(FORKS))).get(" ".join(row.split()[:2]), "")


def test_the_tables_cover_every_way_in():
    for name in OPERATIONS.keys() - ONLY_FOR_PROGRAMS.keys() - {"events", "top"}:  # test_top.py has a terminal.
        assert any(f"{row} ".startswith(f"{name} ") for row, _ in rows(COMMANDS)), name
    assert {tool.name for tool in tools.TOOLS.describe().tools} == {name for table in TOOLS.values() for name in table}
    offered = [it.uri for it in resources.FIXED] + [it.uri_template for it in resources.TEMPLATES]
    assert {uri.split("/")[2] for uri in offered} == {uri.split("/")[2] for uris in RESOURCES.values() for uri in uris}
    served = {
        f"{method} {route.path}" for route in dashboard(None).routes for method in getattr(route, "methods", ["GET"])
    }
    assert {row for row in served if not row.startswith("HEAD")} == {row for row, _ in rows(ROUTES)}
    assert {" ".join(route) for route in control.ROUTES} == {row for row, _ in rows(E2B_ROUTES)}
    for name in (*(row for row, _ in rows(COMMANDS)), *(name for name, *_ in mcp_calls())):
        assert class_of(name)
    assert set(requests.REQUEST.json_schema()["discriminator"]["mapping"]) == CALLS.keys() | NAME_NOTHING


def test_commands(world):
    stranger = world.daemon.stranger("stranger")
    for row, expected in rows(COMMANDS):
        command = world.fill(row)
        result = world.other.cli(command, stdin=inputs(world, row))
        assert result.status in {HIDDEN: (3, 125), DENIED: (4,), OWN_ONLY: (0,)}[expected], (row, result)
        assert MARK not in result.out + result.err and (expected or "prize" not in result.out), row
        assert "Permission denied" in stranger.cli(command).err
    theirs = json.dumps({"box": world.fill("{box}"), "argv": ["echo", MARK]})
    assert world.other.cli("sdk-exec", stdin=f"{theirs}\n").out == ""
    assert world.victim.cli("sdk-exec", stdin=f"{theirs}\n").out == f"{MARK}\n"
    assert "no box" in world.other.ssh(world.fill("{box}"), "true").err
    assert "Permission denied" in stranger.ssh("prize", "true").err


def api_calls(world):
    """Each with its name, and what another user gets."""
    for row, expected in rows(COMMANDS):
        if row != "mcp":
            yield row, as_http(world.fill(row), inputs(world, row)), expected
    for name, request in ONLY_FOR_PROGRAMS.items():
        yield name, world.fill(request), HIDDEN


def test_the_http_api(world):
    outsider = world.daemon.person("outsider")
    outsider.cli("new lent").ok()
    tokens = (outsider.json("token new api")["token"], outsider.json("attach lent")["token"], None)
    with ExitStack() as stack:
        theirs, *strangers = (stack.enter_context(client_for(world.daemon, token)) for token in tokens)
        for name, request, expected in api_calls(world):
            reply = theirs.request(**request)
            assert outcome_of(reply.text) == expected and reply.is_success == (expected is OWN_ONLY), (name, reply.text)
            assert MARK not in reply.text and (expected or "prize" not in reply.text), name
            assert [stranger.request(**request).status_code for stranger in strangers] == [401, 401], name


@pytest.mark.parametrize("scope", [name for name, (options, *_) in SCOPES.items() if options])
def test_the_http_api_under_a_tokens_scope(world, scope):
    with client_for(world.daemon, world.tokens[scope]) as client:
        for name, request, for_another_user in api_calls(world):
            if allowed := outcomes_for(scope, name, for_another_user):
                reply = client.request(**request)
                assert outcome_of(reply.text) in allowed, (name, reply.text)
                assert MARK not in reply.text or SCOPES[scope][2], name


def test_tools_and_resources(world):
    token = world.other.json("token new mcp")["token"]
    world.other.cli("new lent").ok()
    lent = world.other.json("attach lent")["token"]
    for _, method, params, expected in mcp_calls():
        status, text = call_mcp(world, token, method, params)
        assert status == 200 and (HIDDEN in text) == (expected == HIDDEN), (params, text)
        assert [call_mcp(world, it, method, params)[0] for it in (None, lent)] == [401, 401]
    for tool in attached.TOOLS.describe().tools:
        params = {"name": tool.name, "arguments": dict.fromkeys(tool.input_schema.get("required", ()), "x")}
        assert [call_mcp(world, it, "tools/call", params, BOX_MCP_PATH)[0] for it in (None, token)] == [401, 401]
        params["arguments"]["box"] = "{box}"
        assert "there is no field" in call_mcp(world, lent, "tools/call", params, BOX_MCP_PATH)[1]


def test_routes(world):
    daemon, origin, owner = world.daemon, {"Origin": world.daemon.url}, login_headers(world.daemon, world.victim)
    token = {"Authorization": f"Bearer {world.other.json('token new web')['token']}"}
    for row, expected in rows(ROUTES):
        method, path = world.fill(row).split()
        theirs = {"fork": "{box}", "boxes": "{binned}", world.fill("box {done}"): "on"}
        form = {"data": {"text": "yes", "data": "1", **world.fill(theirs)}} if method == "POST" else {}
        replies = [
            fetch(daemon.url + path, method, it, **form) for it in (login_headers(daemon, world.other) | token, origin)
        ]
        assert tuple(it.status_code for it in replies) == expected and not any(MARK in it.text for it in replies), row
        if method == "POST" and expected == (404, 401):  # A surface's origin and an app's, with the owner's own login.
            for forged in ("null", "http://app.localhost:8422"):
                assert fetch(daemon.url + path, method, owner | {"Origin": forged}, **form).status_code == 403, row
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
    others = OPERATIONS.keys() | {name for table in TOOLS.values() for name in table}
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


@pytest.mark.parametrize("scope", [name for name, it in SCOPES.items() if it[0]])
def test_tools_and_resources_under_a_tokens_scope(world, scope):
    for name, method, params, for_another_user in mcp_calls():
        if allowed := outcomes_for(scope, name, for_another_user):
            status, text = call_mcp(world, world.tokens[scope], method, params)
            assert status == 200 and outcome_of(text) in allowed, (params, text)


def test_commands_tools_and_resources_from_a_parent(world):
    for row, for_another_user in rows(COMMANDS):
        if allowed := outcomes_for("parent", row, for_another_user):
            result = world.victim.ssh("parent", f"box-guest fleet {world.fill(row)}", stdin=inputs(world, row))
            assert {0: OWN_ONLY, 3: HIDDEN, 4: DENIED}[result.status] in allowed, (row, result)
            assert MARK not in result.out + result.err, row
    theirs = json.dumps({"box": world.fill("{box}"), "argv": ["echo", MARK]})
    assert world.victim.ssh("parent", "ssh cli@hopd sdk-exec", stdin=f"{theirs}\n").out == ""
    for login in ("prize", world.fill("{box}"), "parent"):
        assert "no box" in world.victim.ssh("parent", f"ssh {login}@hopd true").err
    with world.victim.start("parent", "box-guest fleet mcp") as server:

        def send(**message):
            server.stdin.write(json.dumps({"jsonrpc": "2.0", **world.fill(message)}).encode() + b"\n")
            server.stdin.flush()

        send(id=0, method="initialize", params=GREETING)
        server.stdout.readline()
        send(method="notifications/initialized")
        for number, (name, method, params, for_another_user) in enumerate(mcp_calls(), 1):
            send(id=number, method=method, params=params)
            reply = server.stdout.readline().decode()
            allowed = (
                {DENIED}
                if "snapshot" in params.get("arguments", ())
                else outcomes_for("parent", name, for_another_user)
            )
            assert outcome_of(reply) in allowed and MARK not in reply, (params, reply)


@pytest.mark.parametrize("scope", [name for name, it in SCOPES.items() if it[0]])
def test_routes_under_a_tokens_scope(world, scope):
    headers = {"Authorization": f"Bearer {world.tokens[scope]}", "Origin": world.daemon.url}
    for row, (_, without_a_login) in rows(ROUTES):
        method, path = world.fill(row).split()
        assert fetch(world.daemon.url + path, method, headers).status_code == (
            403 if path == "/metrics" else without_a_login
        )
    for host in ("{app}", "80-{sandbox}"):
        status = fetch(world.fill(f"http://{host}.localhost:8422/"), headers=headers).status_code
        assert status == {"timed": 502, "read-only": 409}.get(scope, 404)


def test_e2bs_routes(world):
    url, body = f"{world.daemon.url}/e2b", {"templateID": "saved", "timeout": 1, "pausedRetentionSeconds": 3600}
    world.other.cli("new attached").ok()
    outsiders = [world.other.json("e2b")["E2B_API_KEY"], world.tokens["label"], world.tokens["workspace"]]
    for row, expected in rows(E2B_ROUTES):
        method, path = world.fill(row).split()

        def call(key, method=method, path=path):
            return fetch(url + path, method, {"X-API-KEY": key}, json=body)

        for reply in map(call, outsiders):
            assert reply.status_code == (404 if expected else 200) and MARK not in reply.text, row
            assert expected or reply.json() == [], row
        looking = call(world.tokens["read-only"])
        assert looking.status_code == (200 if method == "GET" else 403) and "AccessToken" not in looking.text, row
        assert [call(it).status_code for it in ("", world.other.json("attach attached")["token"])] == [401, 401]
    theirs = fetch(f"{url}/sandboxes", "POST", {"X-API-KEY": outsiders[0]}).json()
    for route in E2bDoor(None).routes:
        for method in () if route.path.startswith("/e2b") else route.methods - {"HEAD"}:
            for key in ("", theirs["envdAccessToken"], world.token):
                headers = {"E2b-Sandbox-Id": world.fill("{sandbox}"), "X-Access-Token": key, "X-API-KEY": world.token}
                reply = fetch(f"{world.daemon.url}{route.path}?path=/etc/passwd", method, headers, json={})
                assert reply.status_code == 401 or '"unauthenticated"' in reply.text, route.path
