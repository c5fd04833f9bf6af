"""The control commands and the operator's, as far as they go without a box."""

import json
import os
import stat

import pytest

from tests.support.daemon import finished
from tests.support.waiting import PATIENCE


def test_only_a_known_key_gets_in(daemon):
    result = daemon.stranger("mallory").cli("ps")
    assert result.status == 255 and "Permission denied (publickey)" in result.err


def test_help_images_and_whoami(alice):
    assert alice.ssh("cli", options=["-T"]).ok() == alice.cli("help").ok()
    assert "answer ID TEXT" in alice.cli("help").ok()
    assert "--in-box" in alice.cli("help secret set").ok() == alice.cli("secret set --help").ok()
    assert {"base", "claude-code"} <= {image["name"] for image in alice.json("images") if image["built"]}
    assert (alice.json("whoami")["name"], alice.json("whoami")["admin"]) == ("alice", False)


@pytest.mark.parametrize(
    ("login", "command", "status", "phrase"),
    [
        ("a:claud-code", "true", 125, "did you mean claude-code?"),
        ("a:base:huge", "true", 125, "small, medium, large"),
        ("_a", "true", 125, "not a valid box name"),
        ("a" * 41, "true", 125, "not a valid box name"),
        ("cli:base", "true", 125, "cannot be called cli"),
        ("a", "box-guest agent do it", 1, "NAME:claude-code"),
        ("a:claude", "box-guest agent", 2, "the task is empty"),
        ("a:claude", "box-guest agent --modle opus do it", 2, "did you mean --model?"),
        ("a:claude", "box-guest agent --tools Bash Read the file", 2, "--tools Bash,Read"),
        (
            *("a:claude", "box-guest agent do it", 1),
            "no agent credential — set one with ssh cli@HOST secret set CLAUDE_CODE_OAUTH_TOKEN",
        ),
    ],
)
def test_a_bad_login_makes_no_box(alice, daemon, login, command, status, phrase):
    alice.ssh(login, command).refused(status, phrase)
    assert alice.json("ps") == [] and not list((daemon.state / "boxes").iterdir())


def test_on_a_terminal_a_secret_is_not_shown_and_ctrl_c_works(newcomer):
    with newcomer.start("cli", "secret set TYPED", options=["-tt"]) as client:
        client.stdin.write(b"hunter2\r")
        client.stdin.flush()
        assert client.stdout.readline().startswith(b"stored TYPED")
    with newcomer.start("cli", "asks --follow", options=["-tt"]) as client:
        client.stdin.write(b"\x03")
        assert finished(client).status == 130


def test_following_ends_when_its_reader_has(newcomer):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as nobody, newcomer.start("cli", "asks --follow --json", stdout=nobody) as client:
        assert client.wait(PATIENCE) == 141


def test_users_come_and_go_while_the_daemon_runs(daemon):
    bob = daemon.person("bob", "--admin")
    bob.set_secret("BOBS", "his own")
    assert {"name": "bob", "admin": True, "keys": bob.json("whoami")["keys"]} in json.loads(
        daemon.hopd("user", "ls", "--json").ok()
    )
    daemon.hopd("user", "add", "eve", "--key", f"{bob.key}.pub").refused(4, "already belongs to bob")
    daemon.hopd("user", "add", "eve", "--key", bob.key).refused(2, "private key")
    daemon.hopd("user", "rm", "bobb").refused(3, "did you mean bob?")
    daemon.hopd("user", "rm", "bob").refused(4, "last admin")
    daemon.person("carol", "--admin")
    daemon.hopd("user", "rm", "bob").ok()
    assert bob.cli("ps").status == 255

    namesake = daemon.stranger("namesake")
    daemon.hopd("user", "add", "bob", "--key", f"{namesake.key}.pub").ok()
    assert namesake.json("secret ls") == []
    daemon.hopd("user", "rm", "bob").ok()
    daemon.hopd("user", "add", "bob", "--key", f"{bob.key}.pub").ok()
    assert [secret["name"] for secret in bob.json("secret ls")] == ["BOBS"]


def test_the_operator_is_told_what_is_wrong(daemon):
    daemon.hopd("serve").refused(75, "another hopd")
    daemon.hopd("serve", "--state-dir", daemon.folder / "other").refused(75, "--ssh-listen")
    daemon.hopd("serve", "--ssh-lisen", "1").refused(2, "did you mean --ssh-listen?")
    daemon.hopd("serve", "--driver", "wm").refused(2, "no driver")
    daemon.hopd("catalog", "build", "bsae").refused(3, "did you mean base?")
    assert daemon.hopd("catalog", "build", "base").err == "base: up to date\n"


def test_keys_are_private(own_daemon):
    daemon = own_daemon(templates=None).start()
    for name in ("sealing.key", "ssh_host_ed25519_key", "hopd.db"):
        assert stat.S_IMODE((daemon.state / name).stat().st_mode) == 0o600


def test_ssh_config_prints_the_block_that_these_tests_log_in_with(daemon, alice):
    assert daemon.hopd("ssh-config", "--identity", alice.key).ok() == daemon.ssh_config(alice.key)
