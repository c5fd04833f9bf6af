"""The control commands: their options, and what they say of bad ones."""

import json

import pytest


@pytest.mark.parametrize(
    ("command", "status", "phrase"),
    [
        ("pss", 2, "did you mean ps?"),
        ("secret lst", 2, "did you mean ls?"),
        ("ps --jsn", 2, "did you mean --json?"),
        ("ps extra", 2, "too many words"),
        ("log", 2, "log needs BOX"),
        ("log a --from x", 2, "--from"),
        ("log a --from -1", 2, "--from"),
        ("log a --run 99999999999999999999", 2, "--run"),
        ("answer", 2, "answer needs ID"),
        ("answer q1", 2, "answer needs TEXT"),
        ("answer q1 don't", 3, "there is no ask"),
        ("rm", 2, "rm needs a box"),
        ("rm '\x1b[2J", 3, "\\x1b[2J"),
        ("secret set NAME hunter2", 2, "goes on stdin"),
        ("secret set NAME=hunter2", 2, "on stdin"),
        ("secret set -w 'a b' NAME", 2, "not a valid workspace name"),
        ("secret set PATH", 2, "set by hopd"),
        ("secret set anthropic_api_key", 2, "write ANTHROPIC_API_KEY"),
        ("secret rm NOPE", 3, "has no secret"),
    ],
)
def test_a_bad_command_gets_one_line(alice, command, status, phrase):
    result = alice.cli(command, stdin="value")
    result.refused(status, phrase)
    assert result.out == "" and "hunter2" not in result.err


def test_an_error_is_json_on_request(alice):
    result = alice.cli("log nope --json")
    assert json.loads(result.out)["error"].keys() == {"code", "message", "hint", "field"} and result.status == 3


@pytest.mark.parametrize(
    ("value", "phrase"), [("", "empty"), ("\n", "empty"), ("x" * 9_000_000, "64 KiB"), ("a\0b", "NUL")], ids=range(4)
)
def test_a_bad_secret_leaves_the_old_one(newcomer, value, phrase):
    newcomer.set_secret("KEPT", "x" * 65536 + "\n")
    before = newcomer.json("secret ls")
    newcomer.cli("secret set KEPT", stdin=value).refused(2, phrase)
    assert newcomer.json("secret ls") == before


def test_secret_ls_shows_which_credential_pays(newcomer):
    newcomer.set_secret("ANTHROPIC_API_KEY", "sk-ant-key")
    assert "ANTHROPIC_API_KEY is set too" in newcomer.cli("secret set CLAUDE_CODE_OAUTH_TOKEN", stdin="sk-ant-oat").err
    newcomer.set_secret("CLAUDE_CODE_OAUTH_TOKEN", "sk-ant-oat", "-w", "hobby")
    assert [(it["name"], it["workspace"], it["pays"]) for it in newcomer.json("secret ls")] == [
        ("ANTHROPIC_API_KEY", None, True),
        ("CLAUDE_CODE_OAUTH_TOKEN", None, False),
        ("CLAUDE_CODE_OAUTH_TOKEN", "hobby", True),
    ]
    assert "sk-ant" not in newcomer.cli("secret ls").ok()


def test_labels_env_and_show(alice):
    made = alice.json("new Web -w shop --size small --label team=a --label tier=web --env GREETING='hi there' --ttl 1h")
    alice.cli("new db --label team=a").ok()
    assert (made["name"], made["state"], made["labels"]) == ("web", "running", {"team": "a", "tier": "web"})
    assert [box["name"] for box in alice.json("ps --label team=a")] == ["web", "db"]
    assert alice.json("ps --label team=a --label tier=web") == [made]
    assert alice.ssh("web", "echo $GREETING").ok() == "hi there\n"
    shown = alice.json("show", made["id"])
    assert made.items() <= shown.items() and (shown["egress"], shown["run"]) == ("none", None)
    assert shown["suspend_at"] > shown["created_at"] and "suspends" in alice.cli("show web").ok()
    alice.cli("new web").refused(4, "already a box")


@pytest.mark.parametrize(
    ("words", "status", "phrase"),
    [
        ("new x --label team", 2, "KEY=VALUE"),
        ("new x --env ANTHROPIC_API_KEY=sk", 2, "secret set"),
        ("new x --ttl soon", 2, "not a duration"),
        ("new x --ttl 1h --always-on", 2, "contradict"),
        ("new x --delete-after 0", 2, "cannot be 0"),
        ("new x --egress opne", 2, "did you mean open?"),
        ("new x --image bse", 3, "did you mean base?"),
        ("new x --snapshot gone", 3, "no snapshot"),
        ("new x:base", 2, "not a valid box name"),
        ("extend x", 2, "--ttl"),
    ],
)
def test_a_bad_order_makes_nothing(newcomer, words, status, phrase):
    newcomer.cli(words).refused(status, phrase)
    assert newcomer.json("ps") == []
