"""The real Claude Code through what would end a run early or never: servers, outages and a shortage of memory."""

from itertools import chain, repeat

import pytest

from hopd.egress.authority import Authority
from tests.support.daemon import daemon_at_work, finished
from tests.support.internet import PUBLIC, Site, own_network, serving, with_hosts
from tests.support.model_api import OVERLOADED_MIDWAY, ModelApi, bash, say, use
from tests.support.scenarios import out_of_memory
from tests.support.waiting import eventually

SHORT_TIMEOUT = "BASH_DEFAULT_TIMEOUT_MS=500"


@pytest.fixture(scope="module")
def me(alice):
    alice.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
    alice.ssh("box:claude", "true").ok()
    return alice


def test_a_command_times_out_into_the_background_but_a_question_waits(me, api):
    script = api.script(
        bash("answer=$(box-guest ask 'Go on?'); python3 -c 'import time; time.sleep(1)'; echo $answer"),
        bash("python3 -m http.server 8000"),
        bash("curl -sI --retry 9 --retry-connrefused localhost:8000 | head -1", timeout=200_000),
        lambda request: use("TaskStop", task_id=request.tool_results[1].split("ID: ")[1].partition(")")[0]),
        say("served"),
    )
    with me.start("box", f"{SHORT_TIMEOUT} box-guest agent {script}") as client:
        me.cli("answer", me.await_ask("Go on?")["id"], "yes").ok()
        assert "✓ done" in finished(client).ok()
    answer, moved, served, _ = script.requests[-1].tool_results
    assert answer == "yes" and "moved to the background" in moved and "200 OK" in served


def test_the_run_waits_for_a_subagent_in_the_background(me, api):
    helper = api.script(bash("box-guest ask Ready"), say("helped"))
    script = api.script(use("Agent", description="help", prompt=str(helper)), say("waiting"), say("all done"))
    with me.start("box", "box-guest agent", script) as client:
        ask = me.await_ask("Ready")
        eventually(lambda: len(script.requests) == 2, "the first turn end")
        me.cli("answer", ask["id"], "yes").ok()
        assert "all done\n✓ done" in finished(client).ok()
    assert "default 120000" in script.requests[0].text and "helped" in script.requests[-1].text


@pytest.mark.parametrize("failure", [529, OVERLOADED_MIDWAY])
def test_an_overloaded_api_is_ridden_out_and_ps_says_so(me, api, failure):
    replies = chain([failure] * 4, repeat(say("at last")))
    script = api.script(lambda _: next(replies))
    with me.start("box", "box-guest agent", script) as client:
        eventually(lambda: "overloaded" in me.box("box")["message"], "the outage in ps")
        assert "at last\n✓ done" in finished(client).ok()
    assert len(script.requests) == 5 and me.box("box")["message"] == ""


def test_in_a_small_box_the_agent_outlives_what_it_started(me, api):
    out_of_memory(me, api)


@pytest.mark.parametrize(
    ("model", "usage"),
    [
        *(
            (model, {"cache_read_input_tokens": 9000, "cache_creation_input_tokens": 7000})
            for model in ("fable", "sonnet")
        ),
        (
            "opus",
            {
                "cache_creation_input_tokens": 90_000,
                "cache_creation": {"ephemeral_1h_input_tokens": 50_000, "ephemeral_5m_input_tokens": 40_000},
            },
        ),
        ("opus", {"server_tool_use": {"web_search_requests": 3, "web_fetch_requests": 2}, "inference_geo": "us"}),
        ("opus", {"speed": "fast", "cache_read_input_tokens": 9000, "service_tier": "priority"}),
        ("fable", {"speed": "fast"}),
        ("haiku", {"input_tokens": 100_000}),
        ("haiku", {"input_tokens": 1000, "cache_read_input_tokens": 99_001}),
        (
            "opus",
            {
                "iterations": [
                    {"type": "advisor_message", "model": "claude-fable-5-2", "input_tokens": 5000, "output_tokens": 9}
                ]
            },
        ),
    ],
)
def test_the_cost_is_the_clis_own(me, api, model, usage):
    me.ssh("box", "box-guest agent --model", model, api.script(say("done"), usage=usage)).ok()
    assert me.box("box")["cost_usd"] == pytest.approx(me.events("box")[-1]["total_cost_usd"])


def test_the_trace_has_each_thing_once_and_no_secret(me, api, daemon):
    me.set_secret("DB_PASSWORD", "correct-horse")
    steps = [
        [say(f"step {number}"), bash(f"echo $DB_PASSWORD; seq {number}000 {number}999")] for number in range(1, 21)
    ]
    script = api.script(*steps, say("finished"))
    me.ssh("box", "box-guest agent", script).ok()
    story, lines = me.cli("trace box").ok(), [event["data"] for event in me.json("trace box")["events"]]
    assert story.count("\n    step 7\n") == story.count("\n    7000\n") == story.count(script.tag) == 1
    assert "by the box's account" not in story and "box-guest ask" in "".join(lines)
    assert sum(map(len, lines)) < 1.2 * int(script.requests[-1].headers["content-length"])
    assert "[secret:DB_PASSWORD]" in story and b"correct-horse" not in daemon.stored_bytes()


def test_web_tools_follow_the_egress_policy(tmp_path):
    (tmp_path / "hosts").write_text(f"{PUBLIC} docs.test other.test\n")
    (tmp_path / "guide.txt").write_text("Use the frobnicator.")
    authority, hosts = Authority(tmp_path / "ca.pem"), with_hosts(tmp_path / "hosts")
    flags = ("--driver", "container", "--box-ca-file", tmp_path / "ca.pem")
    with (
        own_network(),
        serving(Site(443, tmp_path, authority)) as site,
        ModelApi() as api,
        daemon_at_work(api.url, *flags, command=hosts) as daemon,
    ):
        me = daemon.start().person("alice")
        me.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
        reader, searcher = api.script(say("It says to frobnicate.")), api.script(say("Found it."))
        script = api.script(
            use("WebFetch", url="https://docs.test/guide.txt", prompt=str(reader)),
            use("WebFetch", url="https://other.test/guide.txt", prompt=str(reader)),
            use("WebSearch", query=str(searcher)),
            say("done"),
        )
        me.cli("new box --image claude --egress docs.test").ok()
        me.ssh("box", "box-guest agent", script).ok()
        fetched, refused, searched = script.requests[-1].tool_results
        assert "frobnicat" in fetched and "frobnicat" not in refused and len(site.requests) == 1
        assert "egress is not open" in searched and not searcher.requests
        me.cli("egress set box open").ok()
        me.ssh("box", "box-guest agent", script).ok()
        assert "Found it." in script.requests[-1].tool_results[-1]


def test_a_run_outlives_its_client_and_stop_ends_all_its_children(me, api):
    me.ssh("stopped:claude", "true").ok()
    script = api.script(
        bash("box-guest ask 'Client gone?'"),
        bash("setsid sleep 7001 >/dev/null 2>&1 & sudo sleep 7002 & box-guest ask 'Never answered?'"),
    )
    with me.start("stopped", "box-guest agent", script):
        ask = me.await_ask("Client gone?")
    me.cli("answer", ask["id"], "yes, it's gone").ok()
    me.await_ask("Never answered?")
    assert script.requests[-1].tool_results == ["yes, it's gone"]
    eventually(lambda: me.ssh("stopped", "pgrep -cx sleep").out == "2\n", "both children")

    with me.start("cli", "log stopped --follow") as follower:
        assert follower.stdout.readline().startswith(b"run ")
        assert "cancelled" in me.cli("stop stopped").ok()
        assert finished(follower).ok().splitlines()[-1].startswith("■ cancelled")
    assert me.ssh("stopped", "pgrep -a 'sleep|claude'").out == ""
    assert me.json("asks") == []
    me.ssh("stopped", "box-guest status done").ok()
    assert (me.box("stopped")["status"], me.box("stopped")["exit_code"]) == ("cancelled", 130)
