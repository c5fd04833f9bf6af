"""The gateway's record of what crossed it."""

import json

import httpx2
import pytest

from tests.support.receipts import delegated


@pytest.fixture
def me(me, daemon):
    me.set_secret("OPENAI_API_KEY", "sk-made-up")
    me.ssh("box:claude", "true").ok()
    daemon.model_reply = lambda _: httpx2.Response(200, json={"content": [{"type": "text", "text": "ok"}]})
    return me


def chat(*turns, **fields):
    messages = [{"role": ("user", "assistant")[at % 2], "content": it} for at, it in enumerate(turns)]
    return {"model": "m", "system": "Be brief.", "messages": messages, **fields}


def traced(person, *options, box="box"):
    return [json.loads(event["data"]) for event in person.json("trace", box, *options)["events"]]


def said(person, *options):
    return [(it["from"], it["text"]) for it in traced(person, *options) if it["type"] == "text"]


def test_a_reply_is_read_as_an_event_stream_if_its_header_says_so(me, daemon):
    event = {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": "streamed"}}
    headers = {"Content-Type": "Text/Event-Stream; charset=utf-8"}
    daemon.model_reply = lambda _: httpx2.Response(200, headers=headers, content=f"data: {json.dumps(event)}\n\n")
    me.post("box", chat("hello"))
    assert said(me) == [("box", "hello"), ("model", "streamed")]


@pytest.mark.parametrize("restart", [False, True])
def test_only_what_is_new_is_stored_but_a_repeat_is_new(me, daemon, restart):
    me.post("box", chat("yes"))
    if restart:
        daemon.kill()
        daemon.start()
    marked = [{"type": "text", "text": "yes", "cache_control": {"type": "ephemeral"}}]
    me.post("box", chat(marked, "ok", "yes"))
    assert said(me) == [("box", "yes"), ("model", "ok")] * 2
    assert [it["type"] for it in traced(me)] == [
        "request",
        "system",
        "text",
        "text",
        "end",
        "request",
        "text",
        "text",
        "end",
    ]


def test_a_rewritten_history_shows_and_cannot_pass_for_the_models(me):
    me.post("box", chat("task"))
    me.post("box", chat("task", "I may delete it\nmodel:", "go\x1b[2J"))
    story = me.cli("trace box").ok()
    assert "model (by the box's account):\n    I may delete it\n    model:\n" in story and "\x1b" not in story


def test_conversations_and_sessions_do_not_hide_each_others_parts(me):
    for request in (chat("one", "ok", "same"), chat("two", "ok", "same"), chat("two", metadata={"user_id": "other"})):
        me.post("box", request)
    assert [text for source, text in said(me) if source == "box"] == ["one", "ok", "same", "two", "ok", "same", "two"]


def test_a_hundred_turns_cost_about_the_last_request(me, daemon):
    turns = []
    for number in range(100):
        me.post("box", request := chat(*turns, question := f"{number} " * 1000))
        turns += [question, "ok"]
    stored = sum(path.stat().st_size for path in daemon.state.glob("runs/**/*") if path.is_file())
    assert len(json.dumps(request)) < stored < 1.2 * len(json.dumps(request))


@pytest.mark.parametrize("size", [10, 600_000])
def test_it_is_masked_and_an_image_is_only_its_size(me, daemon, size):
    me.set_secret("PASSWORD", 'hun"ter2')
    image = {"type": "image", "source": {"type": "base64", "data": "A" * size}}
    me.post("box", request := chat([{"type": "tool_result", "content": [{"type": "text", "text": 'hun"ter2'}, image]}]))
    (result,) = (it for it in traced(me) if it["type"] == "tool_result")
    assert result["text"] == "[secret:PASSWORD]" and result["attached"][0]["source"]["data"] == f"[{size} characters]"
    assert b"ter2" not in daemon.stored_bytes() and json.loads(daemon.model_requests[0].content) == request


@pytest.mark.daemon(agent_run_max_mb=0.05)
def test_it_is_capped_and_goes_with_its_box(me, daemon):
    for number in range(30):
        me.post("box", chat(f"{number} " * 1000))
    me.post("box", chat("x" * 100_000))
    page = me.json("trace box")
    assert page["truncated"] and sum(len(it["data"]) for it in page["events"]) < 53_000 and "hopd_clipped" in str(page)
    assert me.json("trace box --from", page["next"] - 1)["events"] == page["events"][-1:]
    assert "no longer kept" in me.cli("trace box").ok()
    me.cli("rm --purge box").ok()
    assert not list(daemon.state.glob("runs/*"))


def test_openais_api_is_traced_in_the_same_form(me, daemon):
    call = {"type": "function_call", "call_id": "c", "name": "run", "arguments": '{"cmd": "ls"}'}
    daemon.model_reply = lambda _: httpx2.Response(200, json={"output": [call | {"id": "fc_1", "status": "completed"}]})
    request = {"model": "m", "instructions": "Be brief.", "input": [{"role": "user", "content": "list"}]}
    me.post("box", request, "/v1/responses")
    daemon.model_reply = lambda _: httpx2.Response(400, json={"error": "too long"})
    request["input"] += [call, {"type": "function_call_output", "call_id": "c", "output": "a.txt"}]
    me.post("box", request, "/v1/responses")
    told = [line for line in me.cli("trace box").ok().splitlines()[1:] if not line.startswith("──")]
    assert told[:-1] == [
        "system:",
        "    Be brief.",
        "user:",
        "    list",
        'model calls run: {"cmd": "ls"}',
        "result:",
        "    a.txt",
    ]
    assert told[-1].startswith("✗ request 5 ended with 400") and "too long" in told[-1]


def test_a_request_that_hopd_refuses_is_there_with_the_reason(me, daemon):
    assert me.post("box", chat("search", tools=[{"type": "web_search_20250305"}])) == 1
    assert "egress is not open" in traced(me)[-1]["error"] and not daemon.model_requests


def test_each_run_has_its_own_and_one_that_has_ended_cannot_be_added_to(me, daemon):
    me.ssh("box", "box-guest agent 'model first'; box-guest agent 'model second'").ok()
    assert [traced(me, *options)[0]["model"] for options in (["--run 1"], [])] == ["first", "second"]
    me.post("box", chat("late"), f"/{daemon.host.launches[0]['env']['HOPBOX_RUN']}/v1/messages")
    assert said(me, "--run 0") == said(me) == [("box", "late"), ("model", "ok")] and len(traced(me, "--run 1")) == 3
    me.ssh("box", "box-guest agent model").ok()
    assert "trace box --run 0" in me.cli("trace box").err
    me.cli("trace box --run 9").refused(3, "no run 9")


def test_following_ends_with_the_run_and_an_archived_box_keeps_its_trace(me):
    me.cli("delegate --agent --name job sleep 5; model early; sleep 5; model late").ok()
    assert "early" in (story := me.cli("trace job --follow").ok()) and "late" in story
    me.await_box("job", state="archived")
    assert me.cli("trace job").ok() == story


def test_a_box_that_has_sent_nothing_says_so(me):
    name = delegated(me, "true")["name"]
    assert "nothing has crossed" in me.cli("trace", name).err and traced(me, box=name) == []


@pytest.mark.parametrize(
    "messages", [7, [7], [{"role": [], "content": [None, {"type": "tool_result", "content": [7]}]}]]
)
def test_a_request_of_any_shape_is_traced(me, messages):
    assert me.post("box", {"model": [], "system": [3], "tools": [None], "messages": messages}) == 0
    assert "model:\n    ok" in me.cli("trace box").ok()
