"""Conversations with the real Claude Code and the real Codex."""

import json
import signal

import pytest

from tests.support.model_api import LIMIT, bash, say
from tests.support.receipts import story


@pytest.fixture(scope="module")
def me(alice):
    alice.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
    alice.set_secret("OPENAI_API_KEY", "sk-openai-made-up")
    return alice


def test_turns_queue_in_order_and_survive_the_daemon(me, api, daemon):
    script = api.script(bash("box-guest ask Hold"), say("one"), say("two"), say("Which one?\n- left\n- right"))
    prompt = f"don't (ever) stop; {script}"
    session = me.ssh("chat:claude", "box-guest session start --model haiku --effort high", prompt).ok().strip()
    ask = me.await_ask("Hold")
    me.cli("session start chat").refused(4, session)
    for text in ("it's second", "third"):
        me.cli("session send", session, text).ok()
    early = me.json("session log", session)
    assert story(early) == [("user", prompt), ("user", "it's second"), ("user", "third")]

    daemon.stop(signal.SIGKILL)
    daemon.start()
    me.cli("answer", ask["id"], "go").ok()
    (box,) = me.json("wait chat")
    page = me.json("session log", session)
    assert story(page)[3:] == [("result", "one"), ("result", "two"), ("result", "Which one?\n- left\n- right")]
    assert [event["seq"] for event in page["events"]] == list(range(page["next"]))
    for cursor in range(page["next"] + 1):
        assert me.json("session log", session, "--from", cursor)["events"] == page["events"][cursor:]
    assert page["events"][: early["next"]] == early["events"]
    assert (box["status"], box["message"]) == ("needs-you", "Which one?")
    assert box["cost_usd"] == pytest.approx(4 * (100 * 0.1 + 20 * 0.5) / 1e6)
    for request in script.requests:
        assert "haiku" in request.body["model"] and '"effort": "high"' in json.dumps(request.body)
        assert "box-guest ask" in request.text
    assert "> it's second" in me.cli("session log", session).ok()

    me.ssh("chat", "rm -r .claude/projects").ok()
    for text in ("lost", "also lost"):
        me.cli("session send", session, text)
    assert me.cli("wait chat").status == 1
    errors = [text for kind, text in story(me.json("session log", session)) if kind == "hopd_error"]
    assert len(errors) == 1 and "No conversation found" in errors[0]
    me.cli("session send", session, "again").refused(4, "No conversation found")


def test_what_the_agent_rejects_comes_back_in_its_words(me, api):
    me.ssh("picky:claude", "true").ok()
    session = me.cli("session start picky --effort extreme", api.script(say("never"))).ok().strip()
    assert "Unknown --effort value 'extreme'" in me.cli("session log", session, "--follow").ok()
    assert me.json("session ls")[-1]["state"] == "failed"


def test_a_rate_limit_holds_the_waiting_turns_until_continue(me, api):
    me.set_secret("CLAUDE_CODE_OAUTH_TOKEN", "sk-ant-oat01-made-up", "-w", "plan")
    me.ssh("limited.plan:claude", "true").ok()
    limited = [True]
    script = api.script(bash("box-guest ask Queued"), *[lambda _: LIMIT if limited else say("fine")] * 5)
    session = me.cli("session start limited", script).ok().strip()
    ask = me.await_ask("Queued")
    for text in ("second", "third"):
        me.cli("session send", session, text).ok()
    me.cli("answer", ask["id"], "yes").ok()
    assert me.cli("wait limited").status == 1 and me.box("limited")["status"] == "rate-limited"
    assert me.json("session ls")[-1]["turns_waiting"] == 2
    limited.clear()
    me.cli("continue limited").ok()
    assert me.json("wait limited")[0]["result"] == "fine" and me.json("session ls")[-1]["turns_waiting"] == 0


def test_codex_runs_behind_the_same_command_gateway_and_sessions(me, api):
    script = api.script(
        bash("echo $OPENAI_API_KEY $OPENAI_BASE_URL $(cat /proc/self/oom_score_adj) > seen"), say("codex did it")
    )
    run = me.ssh("other:codex", "box-guest agent --model gpt-test --effort high", f"don't {script}")
    assert "codex did it\n✓ done" in run.ok() and "no price for gpt-test" in run.out and "→ Bash" in run.out
    assert me.ssh("other", "cat seen").ok() == "1000\n"
    first = script.requests[0]
    assert first.headers["authorization"] == "Bearer sk-openai-made-up" and "box-guest ask" in first.text
    assert me.json("show other")["run"]["tokens"] == {"input": 120, "output": 40, "cache_read": 80, "cache_write": 0}
    assert me.events("other")[-1]["type"] == "turn.completed"
    traced = [json.loads(event["data"]) for event in me.json("trace other")["events"]]
    assert [(it["type"], it["from"]) for it in traced if it["type"].startswith("tool_")] == [
        ("tool_call", "model"),
        ("tool_result", "box"),
    ]
    assert "box-guest ask" in str(traced) and traced[-2]["text"] == "codex did it"

    script = api.script(bash("box-guest ask Ready"), say("first"), say("second"))
    session = me.cli("session start other", script).ok().strip()
    me.cli("answer", me.await_ask("Ready")["id"], "yes").ok()
    me.cli("session send", session, "more").ok()
    assert me.json("wait other")[0]["result"] == "second"

    me.set_secret("OPENAI_API_KEY", "sk-rejected", "-w", "default")
    assert "rejected the credential" in me.ssh("other", "box-guest agent anything").err


def test_a_session_goes_on_after_a_suspend(me, api):
    me.ssh("talker:claude:small", "true").ok()
    script = api.script(say("first"), say("second"))
    session = me.cli("session start talker", script).ok().strip()
    me.cli("wait talker").ok()
    me.cli("suspend talker").ok()
    me.cli("session send", session, "again").ok()
    assert me.json("wait talker")[0]["result"] == "second"
    me.cli("rm talker").ok()
