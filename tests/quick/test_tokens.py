"""Tokens with limits."""

import pytest

from tests.support.receipts import settled

TASKS = '[[task]]\nkey = "nightly"\ntask = "true"'


def names(user, command="ps"):
    return [it["name"] for it in user.json(command)]


@pytest.mark.parametrize(
    ("options", "reached"),
    [
        ("--label ci=1", ["a"]),
        ("--label ci=1 -w team", ["c", "d"]),
        ("--label ci=1 --label x=y -w team", ["d"]),
        ("-w default", ["a", "b"]),
        ("--ttl 1h", ["a", "b", "c", "d"]),
    ],
)
def test_what_a_token_reaches(alice, options, reached):
    for box in ("a --label ci=1", "b --label ci=2", "c --label ci=1 -w team", "d --label ci=1 --label x=y -w team"):
        alice.cli("snapshot save", alice.json("new", box)["name"], box[0]).ok()
    token = alice.as_token(options)
    assert names(token) == names(token, "snapshot ls") == reached
    assert set(names(token, "ps --label ci=2")) <= set(reached)


def test_what_a_token_makes_gets_its_label(alice):
    token = alice.as_token("--label ci=1 -w team")
    for command in ("new made", "fork made copy", "snapshot save made base", "new restored --snapshot base"):
        token.cli(command).ok()
    token.cli("delegate --name task --label own=1 true").ok()
    token.cli("new lead --spawn 1").ok()
    alice.as_parent("lead").cli("new child").ok()
    assert names(token) == names(alice) and {(it["workspace"], it["labels"]["ci"]) for it in alice.json("ps")} == {
        ("team", "1")
    }
    token.cli("new other --label ci=2").refused(4, "has the label ci=1")
    token.cli("new other -w default").refused(4, "only in the workspace team")


def test_keys_of_different_scopes_do_not_meet(alice):
    users = (alice, alice.as_token("--label ci=1"), alice.as_token("--label ci=2"))
    first, again = (
        [user.cli("apply --json", stdin=TASKS).ok().count('"created": true') for user in users] for _ in "12"
    )
    assert (first, again) == ([1, 1, 1], [0, 0, 0]) and len(settled(alice, *names(alice))) == 3


def test_a_token_ends_on_time_across_a_restart(alice, daemon):
    token = alice.as_token("--ttl 1h")
    daemon.sleep(3000)
    daemon.kill()
    daemon.start()
    assert token.principal and "more" in alice.cli("token ls").ok()
    daemon.sleep(601)
    assert token.principal is None and alice.json("token ls") == []


@pytest.mark.parametrize("options", ["--label ci", "--ttl 0", "--ttl soon", "-w a/b", "-w ''"])
def test_a_limit_that_is_mistyped_makes_no_token(alice, options):
    for command in ("token new ci", "e2b"):
        alice.cli(command, options).refused(2)
    assert alice.json("token ls") == []
