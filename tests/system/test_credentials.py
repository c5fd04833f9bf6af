"""How the real Claude Code is paid for, and what it is told when its credential is rejected."""

import pytest

from tests.support.model_api import bash, say


@pytest.fixture(scope="module")
def owner(alice):
    """Her account has a token, which a workspace's own credential overrides."""
    alice.set_secret("CLAUDE_CODE_OAUTH_TOKEN", "sk-ant-oat01-made-up-for-alice")
    alice.ssh("fixer:claude-code", "true").ok()
    return alice


@pytest.mark.parametrize("options", [(), ("--in-box",)])
def test_an_api_key_pays_from_outside_the_box_or_inside(owner, api, daemon, options):
    key = f"sk-ant-api03-made-up{len(options)}"
    owner.set_secret("ANTHROPIC_API_KEY", key, "-w", "default", *options)
    try:
        script = api.script(bash("echo key=$ANTHROPIC_API_KEY"), say("ok"))
        owner.ssh("fixer", "box-guest agent", script).ok()
    finally:
        owner.cli("secret rm -w default ANTHROPIC_API_KEY").ok()
    assert script.requests[-1].tool_results == [f"key={key if options else ''}"]
    assert script.requests[0].headers["x-api-key"] == key and "authorization" not in script.requests[0].headers
    assert key.encode() not in daemon.stored_bytes()


@pytest.mark.parametrize("name", ["ANTHROPIC_API_KEY", "CLAUDE_CODE_OAUTH_TOKEN"])
def test_a_rejected_credential_fails_without_retries(owner, api, name):
    owner.set_secret(name, "sk-ant-rejected", "-w", "default")
    before = len(api.requests)
    try:
        run = owner.ssh("fixer", "box-guest agent anything")
    finally:
        owner.cli("secret rm -w default", name).ok()
    assert run.status == 1
    assert f"rejected the credential — set a valid one with ssh cli@HOST secret set -w default {name}" in run.err
    assert 1 <= len(api.requests) - before <= 3
    assert owner.box("fixer")["status"] == "failed"
