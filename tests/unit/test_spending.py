import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from box_guest.agents import load_adapter
from hopd.core.errors import UsageError
from hopd.egress.dialects import ANTHROPIC, OPENAI
from hopd.egress.dialects.dialect import Charge, Tokens
from hopd.egress.meter import Meter
from hopd.fleet.endpoints.prices import Prices

USAGE = {"input_tokens": 10, "output_tokens": 1, "cache_read_input_tokens": 20, "cache_creation_input_tokens": 30}
EVENTS = [
    {"type": "message_start", "message": {"usage": USAGE}},
    {"type": "content_block_delta", "delta": {"text": '"usage": {"output_tokens": 0}' + "x" * 371}},
    {"type": "message_delta", "delta": {}, "usage": {"output_tokens": 77, "input_tokens": None}},
]


def metered(text, size=1000, content_type="text/event-stream"):
    meter, data = Meter(ANTHROPIC), text.encode()
    meter.set_content_type(content_type)
    for at in range(0, len(data), size):
        meter.feed(data[at : at + size])
    return meter.finish(request_size=4000)[1][0].tokens


def stream(events):
    return "".join(f"event: x\r\ndata: {json.dumps(event)}\r\n\r\n" for event in events)


@given(st.integers(1, 200))
def test_tokens_are_counted_however_the_reply_is_split(size):
    assert metered(stream(EVENTS), size) == Tokens(10, 77, 20, 30)
    assert metered(json.dumps({"usage": USAGE}, indent=1), size, "application/json") == Tokens(10, 1, 20, 30)


@pytest.mark.parametrize(
    "content_type",
    ["text/event-stream", "Text/Event-Stream", "text/event-stream;charset=utf-8", "TEXT/EVENT-STREAM ; a=b"],
)
def test_a_reply_whose_type_is_an_event_stream_is_read_as_one_however_it_begins(content_type):
    assert metered("{}\n" + stream(EVENTS), content_type=content_type) == Tokens(10, 77, 20, 30)


@pytest.mark.parametrize(
    "content_type", ["application/json", "Application/JSON; charset=utf-8", "text/plain; was=text/event-stream", ""]
)
def test_a_reply_of_any_other_type_is_read_as_json_however_it_begins(content_type):
    assert metered("\ufeff" + json.dumps({"usage": USAGE}), content_type=content_type) == Tokens(10, 1, 20, 30)


def test_hanging_up_before_the_count_does_not_make_a_reply_free():
    assert metered(stream(EVENTS[:2])) == Tokens(10, 100, 20, 30)
    assert metered(stream([{"type": "response.output_text.delta", "delta": "x" * 40}])) == Tokens(1000, 10)


def test_the_operator_can_add_and_override_prices(tmp_path):
    file = tmp_path / "prices.toml"
    file.write_text('\ufeff"gpt-6.3" = { input = 1, output = 2 }\r\n["claude-opus-5-6"]\r\ninput = 0\r\noutput = 0')
    prices, million = Prices(file), Charge(Tokens(*[1_000_000] * 4))
    models = ("gpt-6.3", "gpt-6.3-2026-01-01", "claude-opus-5-6", "claude-sonnet-5-6", "gpt-6.3-pro")
    assert [prices.cost("anthropic", model, million) for model in models] == [5, 5, 0, 14.6, None]
    file.write_text("gpt-6.3 = { input = 1, output = 2 }")
    with pytest.raises(UsageError, match="in quotes"):
        Prices(file)


@pytest.mark.parametrize(
    ("message", "limited"),
    [
        ("exceeded retry limit, last status: 429 Too Many Requests", True),
        ("unexpected status 401 Unauthorized, url: http://127.0.0.1:7411/r4290000000000000/v1/responses", False),
    ],
)
def test_only_a_status_of_429_is_a_rate_limit_for_codex(message, limited):
    assert load_adapter("codex").report({"type": "turn.failed", "error": {"message": message}}).rate_limited is limited


def cost_of(dialect, model, reply):
    (meter := Meter(dialect)).feed(json.dumps(reply).encode())
    return sum(Prices(None).cost(dialect.name, it.model or model, it) for it in meter.finish(0)[1])


@pytest.mark.parametrize(
    ("reply", "dollars"),
    [
        ({"usage": {"input_tokens": 100_000, "output_tokens": 1000}}, 0.84),
        ({"usage": {"input_tokens": 100_000, "input_tokens_details": {"cached_tokens": 50_000}}}, 0.42),
        ({"usage": {"input_tokens": 100_000, "input_tokens_details": {"cache_write_tokens": 100_000}}}, 1),
        ({"usage": {"input_tokens": 300_000}}, 4.8),
        ({"usage": {"input_tokens": 100_000}, "service_tier": "priority"}, 1.6),
        ({"usage": {"input_tokens": 0}, "output": [{"type": "web_search_call"}] * 2}, 0.02),
    ],
)
def test_openais_models_are_priced_by_the_package(reply, dollars):
    assert cost_of(OPENAI, "gpt-6.3-astra", reply) == pytest.approx(dollars)


def test_an_older_claude_is_priced_by_the_package_and_an_unknown_model_is_not():
    usage = {"cache_creation_input_tokens": 1000, "cache_creation": {"ephemeral_1h_input_tokens": 1000}}
    assert cost_of(ANTHROPIC, "claude-sonnet-4-5-20250929", {"usage": usage}) == pytest.approx(0.006)
    for dialect, model in ((OPENAI, "gpt-99"), (OPENAI, ""), (OPENAI, "omni-moderation-latest"), (ANTHROPIC, "gpt-5")):
        assert Prices(None).cost(dialect.name, model, Charge()) is None


@pytest.mark.parametrize(
    ("steps", "dollars"),
    [
        ([{"type": "message", "input_tokens": 1000}], 0.004),
        ([{"type": "compaction", "input_tokens": 100_000}, {"type": "message", "input_tokens": 1000}], 0.404),
        (
            [{"type": "message", "input_tokens": 1000}, {"type": "fallback_message", "model": "claude-sonnet-5-6"}],
            0.002,
        ),
        (
            [{"type": "message", "output_tokens": 1000}, {"type": "fallback_message", "model": "claude-sonnet-5-6"}],
            0.022,
        ),
    ],
)
def test_the_steps_that_the_totals_leave_out_are_counted(steps, dollars):
    reply = {"usage": {"input_tokens": 1000, "iterations": steps}}
    assert cost_of(ANTHROPIC, "claude-opus-5-6", reply) == pytest.approx(dollars)


@pytest.mark.parametrize(
    ("model", "same_as"),
    [("anthropic/claude-sonnet-5.6", "claude-sonnet-5-6"), ("openai/gpt-6.3-astra", "gpt-6.3-astra")],
)
def test_a_name_with_its_maker_has_that_makers_price_in_either_api(model, same_as):
    prices, charge = Prices(None), Charge(Tokens(1000, 1000))
    expected = prices.cost(model.partition("/")[0], same_as, charge)
    assert expected and {prices.cost(api, model, charge) for api in ("anthropic", "openai")} == {expected}


def test_an_open_model_has_openrouters_price_only_there():
    prices, model, charge = Prices(None), "meta-llama/llama-3.3-70b-instruct", Charge(Tokens(1000, 1000))
    assert prices.cost("openai", model, charge, is_on_openrouter=True) and prices.cost("openai", model, charge) is None
