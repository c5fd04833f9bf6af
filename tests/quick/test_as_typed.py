"""Input as people really type, paste and save it, and input that is far too large."""

import asyncssh
import pytest

from hopd.egress.webhooks import TryLaterError
from tests.support.receipts import delegated, settled

FILE = '[[task]]\nkey = "job"\ntask = """\necho a\u00a0b\n"""\n'


@pytest.mark.parametrize(
    "saved", [FILE.replace("\n", "\r"), f"```toml\n{FILE}```\n", f"\n```\n{FILE}```".replace("\n", "\r\n")]
)
def test_a_task_file_is_read_as_it_was_saved_or_pasted(me, saved):
    me.cli("apply", stdin=saved).ok()
    assert settled(me, "job")[0]["task"] == "echo a\u00a0b\n"


@pytest.mark.parametrize("space", ["\u00a0", "\u202f", "\u200b"])
def test_an_odd_space_is_named_as_the_cause(me, space):
    me.cli("apply", stdin=FILE.replace("key ", f"key{space}")).refused(2, "line 2", "no-break or invisible space")


@pytest.mark.parametrize("line", ["{} = 1", "[{}]", "[[ {} ]]"])
@pytest.mark.parametrize("part", ["a", '"a b" ', "'a'"])
def test_a_key_of_very_many_parts_is_refused(me, line, part):
    me.cli("apply", stdin=FILE + line.format(".".join([part] * 10_000))).refused(2, "line 6", "16 parts")


def test_a_command_with_very_many_options_is_refused(me):
    me.cli("ps", *(f"--label key{number}=1" for number in range(800))).refused(2, "200 options")
    me.cli("delegate", "--keep " * 30_000, "true").refused(2, "200 options")
    me.cli("ps", *(f"--label key{number}=1" for number in range(64))).ok()


@pytest.mark.parametrize("pasted", ['export NAME="a b c"', "NAME='a b c';\n", '$env:NAME = "a b c"\r\n'])
def test_a_secret_with_spaces_loses_its_assignment(me, pasted):
    me.set_secret("NAME", pasted)
    assert me.ssh("box", "echo $NAME").ok() == "a b c\n"


def test_several_keys_are_removed_at_once_or_none_is(me):
    for comment in ("a@x", "b@x", "a@x b@x", "c@x"):
        key = asyncssh.generate_private_key("ssh-ed25519", comment=comment)
        me.cli("key add", stdin=key.export_public_key()).ok()
    me.cli("key rm c@x missing").refused(3, "no key 'missing'")
    assert [len(me.json("key rm a@x b@x")["removed"]) for _ in range(2)] == [1, 2]
    assert [key["comment"] for key in me.json("key ls")][1:] == ["c@x"]


def test_a_webhook_is_left_alone_for_as_long_as_it_asks(me, daemon, notices):
    daemon.webhooks.failure = TryLaterError("the webhook answered 429: slow down", 1000)
    delegated(me, "true")
    assert notices() == [] and "slow down" in me.cli("notify show").ok()
    daemon.webhooks.failure = None
    daemon.sleep(900)
    assert notices() == []
    daemon.sleep(100)
    assert len(notices()) == 1


def test_an_empty_time_of_day_is_refused(me):
    me.cli("schedule set nightly --at ''", stdin=FILE).refused(2, "not a time of day")


@pytest.mark.parametrize(
    ("command", "phrase"),
    [
        ("new a --size small --size large", "--size is given twice"),
        ("rm a --purge=maybe", "--purge is wrong"),
        ("rm a --json=no", "--json takes no value"),
        ("new " + "a" * 20_000, "NAME is over 16 KiB"),
        ("rm" + " a" * 3000, "2,500 times"),
    ],
    ids=range(5),
)
def test_an_option_with_two_readings_or_over_its_limit_is_refused(me, command, phrase):
    me.cli(command).refused(2, phrase)
