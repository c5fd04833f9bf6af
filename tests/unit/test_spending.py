import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from box_guest.agents import load_adapter
from hopd.egress.meter import Meter, Tokens
from hopd.egress.providers import ANTHROPIC
from hopd.errors import UsageError
from hopd.fleet.billing.prices import Prices

USAGE = {"input_tokens": 10, "output_tokens": 1, "cache_read_input_tokens": 20, "cache_creation_input_tokens": 30}
EVENTS = [
    {"type": "message_start", "message": {"usage": USAGE}},
    {"type": "content_block_delta", "delta": {"text": '"usage": {"output_tokens": 0}' + "x" * 371}},
    {"type": "message_delta", "delta": {}, "usage": {"output_tokens": 77, "input_tokens": None}},
]


def metered(text, size=1000):
    meter, data = Meter(ANTHROPIC.read_usage), text.encode()
    for at in range(0, len(data), size):
        meter.feed(data[at : at + size])
    return meter.tokens(request_size=4000)


def stream(events):
    return "".join(f"event: x\r\ndata: {json.dumps(event)}\r\n\r\n" for event in events)


@given(st.integers(1, 200))
def test_tokens_are_counted_however_the_reply_is_split(size):
    assert metered(stream(EVENTS), size) == Tokens(10, 77, 20, 30)
    assert metered(json.dumps({"usage": USAGE}, indent=1), size) == Tokens(10, 1, 20, 30)


def test_hanging_up_before_the_count_does_not_make_a_reply_free():
    assert metered(stream(EVENTS[:2])) == Tokens(10, 100, 20, 30)
    assert metered(stream([{"type": "response.output_text.delta", "delta": "x" * 40}])) == Tokens(1000, 10)


def test_the_operator_can_add_and_override_prices(tmp_path):
    file = tmp_path / "prices.toml"
    file.write_text('\ufeff"gpt-6.3" = { input = 1, output = 2 }\r\n["claude-opus-5-6"]\r\ninput = 0\r\noutput = 0')
    prices, million = Prices(file), Tokens(*[1_000_000] * 4)
    models = ("gpt-6.3", "gpt-6.3-2026-01-01", "claude-opus-5-6", "claude-sonnet-5-6", "gpt-6.3-pro")
    assert [prices.cost(model, million) for model in models] == [5, 5, 0, 14.6, None]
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
