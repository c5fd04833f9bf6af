"""Users' model servers, and what the gateway makes of an API's refusals."""

import json

import httpx2
import pytest

from tests.support.receipts import delegated, settled

KEY = "a-made-up-key"


def store(me, options="", name="own", url="http://models.test:8080", key=KEY):
    return me.cli("endpoint set", name, url, "--api anthropic --model small-one", options, stdin=key).ok()


def hosts(daemon):
    return [request.url.host for request in daemon.model_requests]


def events(*items):
    text = "".join(f"data: {json.dumps(item)}\n\n" for item in items)
    return httpx2.Response(200, headers={"content-type": "text/event-stream"}, content=text)


@pytest.mark.parametrize(
    ("options", "key", "sent"),
    [("", KEY, {"x-api-key": KEY}), ("--auth bearer", f"{KEY}\r\n", {"authorization": f"Bearer {KEY}"}), ("", "", {})],
)
def test_an_endpoint_gets_its_own_key_and_no_other(me, daemon, options, key, sent):
    store(me, options, key=key)
    assert delegated(me, "--agent --endpoint own model")["status"] == "done"
    (request,) = daemon.model_requests
    assert request.url == "http://models.test:8080/v1/messages"
    assert {name: value for name, value in request.headers.items() if name in ("x-api-key", "authorization")} == sent
    assert KEY not in me.cli("endpoint ls --json").ok() + me.cli("secret ls --json").ok()


@pytest.mark.parametrize(
    ("api", "url", "called"),
    [
        ("anthropic", "https://a.test/api/v1/messages", "https://a.test/api/v1/messages"),
        ("anthropic", "https://a.test/api/", "https://a.test/api/v1/messages"),
        ("openai", "http://a.test:11434", "http://a.test:11434/v1/chat/completions"),
        ("openai", "https://a.test/v1beta/openai/", "https://a.test/v1beta/openai/chat/completions"),
    ],
)
def test_a_url_may_be_written_as_any_client_takes_it(me, daemon, api, url, called):
    me.cli("endpoint set own", url, "--api", api, "--model m").ok()
    me.cli("endpoint test own")
    assert daemon.model_requests[1].url == called


@pytest.mark.parametrize(
    ("words", "status", "phrase"),
    [
        ("endpoint set a models.test --api openai", 2, "http://models.corp:8080"),
        ("endpoint set a http://me:word@models.test --api openai", 2, "key on stdin"),
        ("endpoint set a http://models.test:99999 --api openai", 2, "not the URL"),
        ("endpoint set none http://models.test --api openai", 2, "another name"),
        ("endpoint set a http://models.test", 2, "--api"),
        ("endpoint rm own -w other", 3, "leave out -w"),
        ("delegate --agent --endpoint onw go", 3, "own"),
        ("delegate --endpoint own true", 2, "add --agent"),
        ("delegate --agent-cli codex --endpoint own go", 4, "needs openai"),
        ("delegate --agent-cli claude go", 2, "claude-code"),
        ("delegate --agent --endpoint own --max-cost 1 go", 4, "small-one has no known price"),
        ("delegate --agent --endpoint own --batch-cost 1 go", 4, "no known price"),
    ],
)
def test_a_mistake_starts_nothing(me, words, status, phrase):
    store(me)
    me.cli(words).refused(status, phrase)
    assert me.json("ps") == [] and len(me.json("endpoint ls")) == 1


def test_a_model_with_no_price_never_costs_nothing_unless_it_is_free(me):
    store(me)
    box = delegated(me, "--agent --name job --endpoint own model small-one")
    assert box["cost_usd"] is None and box["run"]["tokens"]["input"] == 100
    assert not any("$0" in me.cli(command).ok() for command in ("digest", "show job", "usage", "ps"))
    me.cli("continue job --max-cost 1 model").refused(4, "no known price")
    store(me, "--free")
    assert delegated(me, "--agent --endpoint own --max-cost 1 model small-one")["cost_usd"] == 0


def test_work_that_began_on_an_endpoint_never_goes_on_elsewhere_by_itself(me, daemon):
    store(me, "--default")
    me.cli("delegate --agent --name job model; sleep 100; model").ok()
    me.eventually(lambda: daemon.model_requests, "the first request")
    me.cli("endpoint rm own").ok()
    assert settled(me, "job")[0]["status"] == "failed"
    for command in ("continue job model", "retry job"):
        me.cli(command).refused(3, "which the work began on")
    me.cli("continue job --endpoint none model").ok()
    settled(me, "job")
    assert hosts(daemon) == ["models.test", "api.anthropic.com"]


def test_the_nearest_endpoint_is_used_and_a_shared_default_gives_way_to_a_credential(me, daemon):
    admin, guest = daemon.person("boss", "--admin"), daemon.person("guest")
    guest.cli("endpoint set own http://a.test --api anthropic --shared").refused(4)
    store(admin, "--shared --default", url="http://shared.test")
    delegated(guest, "--agent model")
    delegated(me, "--agent model")
    delegated(me, "--agent --endpoint own model")
    store(me, "--default", url="http://account.test")
    store(me, "-w team --default", name="teams", url="http://team.test")
    daemon.stop()
    daemon.start()
    delegated(me, "--agent model")
    delegated(me, "--agent -w team model")
    assert hosts(daemon) == ["shared.test", "api.anthropic.com", "shared.test", "account.test", "team.test"]
    guest.cli("endpoint rm own").refused(3, "only the admin")
    admin.cli("endpoint rm own").ok()
    assert guest.json("endpoint ls") == []


def test_a_reviewer_stays_on_the_authors_endpoint(me, daemon):
    store(me)
    task = "touch repository; echo model > reviewer"
    delegated(me, "--agent --endpoint own --review-with claude-code:other", task)
    delegated(me, "--agent --endpoint own --review-endpoint none", task)
    assert hosts(daemon) == ["models.test", "api.anthropic.com"]


@pytest.mark.parametrize("options", ["--endpoint own", "--endpoint none"])
def test_a_redirect_is_named_and_not_followed(me, daemon, options):
    store(me)
    daemon.model_reply = lambda _: httpx2.Response(308, headers={"location": f"https://other.test/{KEY}"})
    assert delegated(me, "--agent --name job", options, "model")["status"] == "failed"
    trace = me.cli("trace job").ok()
    assert len(daemon.model_requests) == 1 and "redirects to https://other.test/" in trace and KEY not in trace


def refusal(status, **error):
    return httpx2.Response(status, json={"error": {"type": "rate_limit_error", "message": "its-own-words"} | error})


@pytest.mark.parametrize(
    ("reply", "status"),
    [
        (lambda: refusal(429), "rate-limited"),
        (lambda: refusal(429, details={"error_code": "enforced_spend_limit_reached"}), "failed"),
        (lambda: refusal(429, details={"error_code": "credits_required"}), "failed"),
        (lambda: refusal(429, message="its-own-words: Usage credits are required for long context"), "failed"),
        (lambda: refusal(429, type="insufficient_quota"), "failed"),
        (lambda: events({"type": "error", **refusal(429).json()}), "rate-limited"),
    ],
)
def test_a_refusal_costs_nothing_keeps_its_reason_and_waits_only_if_that_helps(me, daemon, reply, status):
    daemon.model_reply = lambda _: reply()
    box = delegated(me, "--agent --name job model; limit" if status == "failed" else "--agent --name job model; exit 1")
    assert (box["status"], box["cost_usd"]) == (status, 0) and "its-own-words" in me.cli("show job").ok()


def server(**faults):
    """Returns a model server that speaks Chat Completions, with any of several faults."""

    def reply(request):
        if request.headers.get(faults.get("header", "authorization"), "").removeprefix("Bearer ") != KEY:
            return httpx2.Response(401, json={"error": {"message": f"bad key {request.headers.get('authorization')}"}})
        if request.method == "GET":
            return httpx2.Response(200, json={"data": [{"id": "m", "max_model_len": faults.get("context", 200_000)}]})
        body = json.loads(request.content)
        if "redirects" in faults:
            return httpx2.Response(308, headers={"location": "https://other.test/"})
        if "elsewhere" in faults:
            return httpx2.Response(404, html="<p>Nothing")
        if body["model"] != "m":
            return httpx2.Response(404, json={"error": f"no model {body['model']}"})
        if faults.get("refuses") in body:
            return httpx2.Response(400, json={"error": {"message": "not here"}})
        call = {"tool_calls": [{"index": 0, "id": "1", "function": {"name": "report", "arguments": "{}"}}]}
        delta = {"content": "ok"} if "talks" in faults else call
        return events({"choices": [{"delta": delta}]}, {"usage": {"prompt_tokens": 9, "completion_tokens": 1}})

    return reply


@pytest.mark.parametrize(
    ("faults", "words", "check", "phrase"),
    [
        ({}, "", None, None),
        ({"header": "x-api-key"}, "", "key", "--auth api-key"),
        ({"header": "other"}, "", "key", "a valid key"),
        ({"redirects": 1}, "", "address", "set it instead"),
        ({"elsewhere": 1}, "", "address", "--api"),
        ({}, "--model n", "model", "it has m"),
        ({"refuses": "tools"}, "", "tool calls", "--jinja"),
        ({"talks": 1}, "", "tool calls", "--jinja"),
        ({"refuses": "stream"}, "", "streaming", "turn streaming on"),
        ({"context": 8192}, "", "context", "--context 8192"),
    ],
)
def test_a_trial_says_what_to_change(me, daemon, faults, words, check, phrase):
    daemon.model_reply = server(**faults)
    me.cli("endpoint set own http://models.test --api openai --model m", stdin=KEY).ok()
    result = me.cli("endpoint test own --json", words)
    found = [
        (one["check"], phrase in one["fix"]) for one in json.loads(result.out)["findings"] if one["verdict"] == "fault"
    ]
    assert (result.status, found) == ((1, [(check, True)]) if check else (0, []))
    assert KEY not in result.out and set(hosts(daemon)) == {"models.test"}


def test_work_does_not_move_to_another_endpoint_of_the_same_name(me, daemon):
    store(me, url="http://accounts.test")
    store(me, "-w default", url="http://workspaces.test")
    delegated(me, "--agent --name job --endpoint own model")
    me.cli("endpoint rm own -w default").ok()
    me.cli("continue job model").refused(3, "which the work began on")
    me.cli("continue job --endpoint own model").ok()
    settled(me, "job")
    assert hosts(daemon) == ["workspaces.test", "accounts.test"]


@pytest.mark.parametrize("pasted", [f'"{KEY}"', f"KEY={KEY}", f"export NAME='{KEY}'\n", f"Authorization: Bearer {KEY}"])
def test_a_key_may_be_pasted_with_what_was_around_it(me, daemon, pasted):
    store(me, key=pasted)
    delegated(me, "--agent --endpoint own model")
    assert daemon.model_requests[0].headers["x-api-key"] == KEY
