"""Tokens with limits."""

import pytest

from tests.support.receipts import settled

PARTS = (("a", "model; model"), ("b", "sleep 600"))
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


def test_the_image_builder_is_out_of_every_narrower_scope(alice):
    token = alice.as_token("-w default")
    token.cli("new image-builder").refused(4, "kept for")
    alice.cli("new image-builder").ok()
    token.cli("rm image-builder").refused(3, "no box")
    assert names(token) == []


@pytest.mark.parametrize("source", ["--fork private", "--snapshot private"])
def test_a_token_cannot_rebuild_a_task_from_what_it_does_not_reach(me, source):
    me.cli("new private --image claude").ok()
    me.cli("snapshot save private private").ok()
    me.cli("delegate --agent --name task --label ci=1", source, "say hi").ok()
    settled(me, "task")
    me.as_token("--label ci=1").cli("continue task say more").refused(3, "not for this credential")
    me.cli("continue task say more").ok()


def test_a_token_cannot_decide_for_a_batch_that_it_reaches_only_in_part(me):
    tasks = [f'[[task]]\nkey = "{it}"\nagent = true\nlabel = "ci={it}"\ntask = "{task}"' for it, task in PARTS]
    me.cli("apply", stdin="\n".join(["batch_cost = 0.0001", *tasks])).ok()
    ask = me.await_ask("budget")
    me.as_token("--label ci=a").cli("answer", ask["id"], "stop").refused(4, "all of the box's batch")
    me.cli("answer", ask["id"], "stop").ok()
