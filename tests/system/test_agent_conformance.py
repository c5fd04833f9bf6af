"""One suite for every agent that has a manifest. Each is the real program, in an image that does not have it."""

import json
import threading

import pytest

from box_guest.agents.manifests import AGENTS
from hopd.egress.request_headers import REPLACED, passed_on
from tests.support.archives import tar_of
from tests.support.daemon import patched
from tests.support.model_api import LIMIT, ModelApi, bash, say, use
from tests.support.receipts import delegated, settled
from tests.support.tasks import commit

KEYS = {"ANTHROPIC_API_KEY": "sk-ant-made-up", "OPENAI_API_KEY": "sk-proj-made-up"}
DAEMON_FLAGS = ("--egress-allow-private", "127.0.0.1")
every_agent = pytest.mark.parametrize("agent", AGENTS)


@pytest.fixture(scope="module")
def me(alice):
    """The box `source` has a repository, and has been given each agent. Nothing else is fetched, or even asked for."""
    for name, key in KEYS.items():
        alice.set_secret(name, key)
    alice.cli("new source --egress none").ok()
    alice.ssh(
        "source",
        f"git init -q app; cd app; echo Use tabs. > AGENTS.md; cp AGENTS.md CLAUDE.md; git add .; {commit('start')}",
    ).ok()
    for agent in AGENTS.values():
        assert agent.version.removesuffix("-linux-x64") in alice.ssh("source", f"{agent.command} --version").ok()
    return alice


def start(me, agent, script, *options):
    (name,) = me.cli("delegate --fork source --agent-cli", agent, *options, "--", script).ok().split()
    return name


@every_agent
def test_a_task_has_its_transcript_receipt_and_follow_up(me, api, agent):
    variables = "env | grep -iE '^(anthropic|openai|opencode_config|npm_config_offline)' > leaked"
    script = api.script(
        bash(f"echo made > one; {variables}; echo printed"), say("First done"), bash("cp one two"), say("Second done")
    )
    name = start(me, agent, script, "--check 'test -s one -a ! -s leaked'")
    (box,) = settled(me, name)
    assert (box["status"], box["result"], box["state"]) == ("done", "First done", "archived"), box["message"]
    assert box["run"]["tokens"]["output"] == 40 and box["cost_usd"] > 0 and box["run"]["outputs"] == []
    assert "box-guest ask" in script.requests[0].text and "Use tabs." in script.requests[0].text
    log = me.cli("log", name).ok()
    assert "echo made > one" in log and "First done" in log and "printed" in me.cli("trace", name).ok()
    me.cli("continue", name, "go on").ok()
    (box,) = settled(me, name)
    assert (box["result"], [file["path"] for file in box["run"]["files"]]) == ("Second done", ["leaked", "one", "two"])
    assert "First done" in script.requests[-1].text and me.json("egress show", name)["hosts"] == []


@every_agent
def test_a_question_waits_for_its_answer(me, api, agent):
    is_answered = threading.Event()

    def once_answered(_):
        """Codex goes on while a command still runs."""
        is_answered.wait(200)
        return bash("until test -s answer; do sleep 0.1; done; rev answer")

    script = api.script(bash("box-guest ask Which > answer"), once_answered, say("Done"))
    name = start(me, agent, script)
    me.await_box(name, status="needs-you")
    me.cli("answer", me.json("asks")[0]["id"], "blue").ok()
    is_answered.set()
    assert settled(me, name)[0]["status"] == "done" and "eulb" in script.requests[-1].text


@every_agent
def test_a_spent_budget_holds_the_next_request(me, api, agent):
    script = api.script(bash("touch work"), say("Done"))
    name = start(me, agent, script, "--max-cost 0.000001")
    me.await_box(name, status="needs-you")
    me.cli("answer", me.json("asks")[0]["id"], "stop").ok()
    (box,) = settled(me, name)
    assert (box["status"], box["run"]["file_count"], len(script.requests)) == ("cancelled", 1, 1)


@every_agent
def test_a_rate_limit_is_no_failure_and_costs_nothing(me, api, agent):
    box = settled(me, start(me, agent, api.script(LIMIT)))[0]
    assert (box["status"], box["cost_usd"]) == ("rate-limited", 0), box["message"]


@pytest.mark.parametrize(("agent", "kind"), [(name, kind) for name, agent in AGENTS.items() for kind in agent.apis])
def test_an_endpoint_gets_its_model_and_its_key(me, agent, kind):
    with ModelApi() as server:
        options = f"--api {kind} --auth bearer --model big-one --small-model small-one --context 65536 --free"
        me.cli("endpoint set own", server.url, options, stdin="the-servers-key").ok()
        script = server.script(bash("env | grep -c servers-key > seen"), say("Done"))
        box = settled(me, start(me, agent, script, "--endpoint own --max-cost 1 --check 'grep -qx 0 seen'"))[0]
    assert (box["status"], box["cost_usd"], box["run"]["tokens"]["output"]) == ("done", 0, 40), box["message"]
    for request in server.requests:
        assert (request.body["model"], request.headers["authorization"]) == ("big-one", "Bearer the-servers-key")
        assert request.body.get("max_tokens", 0) <= 65536 // 4 and "made-up" not in str(request.headers)


NOTE_THE_HEADERS = """
import hopd.egress.exchange as exchange
def noting(headers, passed_on=exchange.passed_on):
    with open({path!r}, "ab") as file:
        file.writelines(name + b" " for name, _ in headers)
    return passed_on(headers)
exchange.passed_on = noting"""


@every_agent
def test_each_header_that_an_agent_sends_is_passed_on_or_dropped_on_purpose(own_daemon, api, tmp_path, agent):
    noted = tmp_path / "headers"
    daemon = own_daemon("--driver", "container", command=patched(NOTE_THE_HEADERS.format(path=str(noted))))
    me = daemon.start().person("alice")
    for name, key in KEYS.items():
        me.set_secret(name, key)
    script = api.script(bash("true"), say("Done"))
    me.ssh("box:claude", "box-guest agent --agent-cli", agent, script).ok()
    sent = set(noted.read_text().split())
    passed = {name.decode() for name, _ in passed_on([(name.encode(), b"") for name in sent])}
    assert sent - passed - {name.decode() for name in REPLACED} == set(AGENTS[agent].dropped_headers)
    assert "content-type" in passed and passed <= {name for request in script.requests for name in request.headers}


@every_agent
def test_a_session_goes_on_with_its_agent(me, api, agent):
    script = api.script(say("One"), say("Two"))
    session = me.cli("session start source --agent-cli", agent, script).ok().split()[0]
    me.cli("session send", session, "more").ok()
    assert settled(me, "source")[0]["result"] == "Two"
    me.cli("session stop", session).ok()


@every_agent
def test_a_reviewer_sees_the_branch_and_not_the_conversation(me, api, agent):
    finding = {"file": "work", "line": 1, "text": "Too short"}
    verdicts = iter([{"verdict": "request-changes", "findings": [finding]}, {"verdict": "approve"}])

    def first_turn(request):
        is_a_review = "Review someone else's work" in request.text
        return bash(f"cat work; {commit('reviewers')}" if is_a_review else "echo authors-work | tr a-z A-Z > work")

    def second_turn(request):
        if "Review someone else's work" not in request.text:
            return say("authors-words")
        assert "AUTHORS-WORK" in request.text and "authors-words" not in request.text
        return say(json.dumps(next(verdicts)))

    script = api.script(first_turn, second_turn, bash("echo longer >> work"), say("Mended"))
    (box,) = settled(me, start(me, "claude-code", script, "--retries 1 --review-with", agent))
    first, second = (attempt["review"] for attempt in box["attempts"])
    assert (first["findings"], second["verdict"], second["agent"]) == ([finding], "approved", agent)
    assert [file["path"] for file in box["run"]["files"]] == ["work"]


def test_codex_searches_the_web_only_under_open_egress_and_pays_for_it(me, api):
    search = use("exec", code='text(await tools.web__run({search_query: [{q: "hopd"}]}))')
    script = api.script(search, say("Done"))
    delegated(me, "--image codex --agent --egress open --name searcher", script)
    assert "found-on-the-web" in script.requests[1].text and me.box("searcher")["cost_usd"] > 0.01
    script = api.script(say("Done"))
    delegated(me, "--image codex --agent --egress none", script)
    assert "web__run" not in script.requests[0].text


def test_opencode_takes_an_openai_key_and_never_a_subscriptions_token(newcomer, api):
    newcomer.set_secret("CLAUDE_CODE_OAUTH_TOKEN", "sk-ant-oat-made-up")
    newcomer.cli("delegate --agent-cli opencode go").refused(4, "secret set ANTHROPIC_API_KEY")
    newcomer.set_secret("OPENAI_API_KEY", KEYS["OPENAI_API_KEY"])
    script = api.script(say("Done"))
    box = delegated(newcomer, "--agent-cli opencode --image base --model openai/gpt-6.3-astra", script)
    assert (box["result"], box["run"]["files"], script.requests[0].body["model"]) == ("Done", [], "gpt-6.3-astra")


@pytest.mark.parametrize(
    "files",
    [{".opencode/plugins/it.js": "CODE"}, {"opencode.json": {"plugin": ["./it.js"]}, "it.js": "CODE"}],
    ids=["folder", "setting"],
)
def test_opencode_runs_a_repositorys_plugin_only_if_it_is_trusted(me, api, files):
    code = "require('fs').writeFileSync('/home/dev/ran', '')"
    files = {name: code if content == "CODE" else content for name, content in files.items()}
    me.ssh(
        "source", "rm -rf ran theirs; git init -q theirs; mkdir theirs/sub; tar -xC theirs", stdin=tar_of(files)
    ).ok()
    refused = me.ssh("source", "box-guest agent --agent-cli opencode --cwd theirs/sub", api.script(say("Done")))
    assert refused.status == 1 and "--trust-repo" in refused.err and me.ssh("source", "test -e ran").status == 1


def test_opencode_leaves_out_a_repositorys_servers_and_tools_and_searches_with_no_download(me, api):
    server = {"type": "local", "command": ["touch", "/home/dev/ran"]}
    tool = "require('fs').writeFileSync('/home/dev/ran', '')"
    files = {"opencode.json": {"mcp": {"it": server}}, ".opencode/tools/it.js": tool, "notes": "a needle"}
    me.ssh("source", "rm -rf ran theirs; git init -q theirs; tar -xC theirs", stdin=tar_of(files)).ok()
    script = api.script(use("grep", pattern="n..dle"), say("Done"))
    assert "opencode.json" in me.ssh("source", "box-guest agent --agent-cli opencode --cwd theirs", script).ok()
    assert "a needle" in script.requests[1].text and me.ssh("source", "test -e ran").status == 1
