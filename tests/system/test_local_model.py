"""An endpoint that is a real llama.cpp, with a real model."""

import json

import pytest

from tests.support.local_model import llama_server
from tests.support.receipts import delegated

pytestmark = pytest.mark.extended
DAEMON_FLAGS = ("--egress-allow-private", "127.0.0.1")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with llama_server(tmp_path_factory.mktemp("llama"), "a-made-up-key") as it:
        yield it


def store(me, server, options, key=None):
    me.cli("endpoint set local", server.url, "--model small --free", options, stdin=key or server.key).ok()


def verdicts(me):
    return {one["check"]: one["verdict"] for one in json.loads(me.cli("endpoint test local --json").out)["findings"]}


def test_an_agent_finishes_a_turn_and_hopd_counts_what_the_server_does(alice, server):
    store(alice, server, "--api anthropic --context 32768 --default")
    before = server.tokens()
    box = delegated(alice, "--agent --tools Read -- Say hello.")
    read, written = (after - earlier for after, earlier in zip(server.tokens(), before, strict=True))
    assert (box["status"], box["cost_usd"]) == ("done", 0) and box["result"], box["message"]
    assert (box["run"]["tokens"]["input"], box["run"]["tokens"]["output"]) == (read, written) and read > 1000


@pytest.mark.parametrize("kind", ["anthropic", "openai"])
def test_a_trial_finds_what_works_and_what_does_not(alice, server, kind):
    store(alice, server, f"--api {kind}")
    found = verdicts(alice)
    assert [found[check] for check in ("address", "key", "model", "streaming", "tokens")] == ["ok"] * 5
    assert (found["tool calls"], found["context"]) == ("fault", "fault")
    store(alice, server, f"--api {kind}", key="a-wrong-key")
    assert verdicts(alice)["key"] == "fault"


def test_a_private_address_needs_the_operators_leave(alice):
    alice.cli("endpoint set other http://127.0.0.2:1 --api openai", stdin="").refused(4, "--egress-allow-private")
