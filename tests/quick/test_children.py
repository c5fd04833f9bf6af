"""The rules for a box's own boxes."""

import pytest

from hopd.egress.policy import Policy
from tests.support.receipts import COST, settled


@pytest.fixture
def parent(me):
    me.cli("new lead --spawn 2 --image claude -w team --label job=1 --egress a.test,*.b.test").ok()
    return me.as_parent("lead")


def test_a_child_is_in_its_parents_place_and_the_parent_sees_only_children(me, parent):
    me.cli("new other -w team --label job=1").ok()
    child = parent.json("new child --label part=a")
    assert (child["parent"], child["workspace"], child["labels"]) == ("lead", "team", {"job": "1", "part": "a"})
    assert me.json("show child")["egress"] == "a.test,*.b.test" and [it["name"] for it in parent.json("ps")] == [
        "child"
    ]
    assert [line.split("  ")[0] for line in me.cli("ps").ok().splitlines()[1:]] == [
        "lead.team",
        "└ child.team",
        "other.team",
    ]
    for command in ("rm lead", "egress set lead open", "show other", "fork other copy", "stop lead"):
        parent.cli(command).refused(3, "no box")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--spawn 1", "cannot have boxes"),
        ("-w other", "only in the workspace team"),
        ("--label job=2", "has the label job=1"),
        *((f"--egress {it}", "wider than") for it in ("open", "ask", "c.test", "b.test", "*.a.test")),
        ("--snapshot any", "may not make, use or remove snapshots"),
    ],
)
def test_a_child_cannot_be_wider(me, parent, options, words):
    for command in (f"new child {options}", f"delegate {options} true"):
        parent.cli(command).refused(4, words)
    assert len(me.json("ps")) == 1


def test_the_limit_is_on_children_at_once(me, parent):
    for command in ("delegate --copies 3 true", "fork . a b c"):
        parent.cli(command).refused(4, "may have 2")
    parent.cli("delegate --agent --name done --copies 2 say hi").ok()
    settled(parent, "done-1", "done-2")
    clients = [parent.start("cli", "new", name) for name in "abc"]
    assert sorted(it.result().status for it in clients) == [0, 0, 4]
    parent.cli("continue done-1 again").refused(4, "may have 2")


def test_a_fork_of_the_parent_is_a_child_with_none_of_its_own(me, parent):
    me.ssh("lead", "echo 1 > file").ok()
    assert parent.json("fork . copy")[0]["parent"] == "lead" and parent.ssh("copy", "cat file").ok() == "1\n"
    assert me.json("show copy")["spawn"] == 0 and me.json("fork copy mine")[0]["parent"] is None


def test_narrowing_the_parent_narrows_its_children(me, parent):
    for name, egress in (("wide", "a.test,*.b.test"), ("narrow", "a.test")):
        parent.cli("new", name, "--egress", egress).ok()
    for user in (me, parent):
        user.cli("egress set narrow open").refused(4, "wider than")
    me.cli("egress set lead x.b.test,c.test").ok()
    assert [me.json("show", name)["egress"] for name in ("wide", "narrow")] == ["x.b.test", "none"]


POLICIES = [Policy.parse(it) for it in ("open", "none", "ask", "a.test", "*.a.test", "*.x.a.test,b.test", "1.2.3.4")]


def test_a_narrowed_policy_is_within_both():
    for one in POLICIES:
        for other in POLICIES:
            assert one.narrowed_to(other).is_within(one) and one.narrowed_to(other).is_within(other)
            assert (one.is_within(other) and other.is_within(one)) == (one == other)


def test_a_parent_answers_its_childrens_questions_but_not_the_daemons(me, parent):
    parent.cli(f"delegate --name child --agent --max-cost {0.9 * COST:f} box-guest ask Colour; model; model").ok()
    parent.cli("answer", me.await_ask("Colour")["id"], "blue").ok()
    parent.cli("answer", (ask := me.await_ask("budget"))["id"], "1").refused(4, "the daemon's own questions")
    assert me.json("asks") == [ask]


@pytest.mark.parametrize("budget", ["--max-cost", "--batch-cost"])
def test_what_children_spend_counts_against_the_parent_even_once_they_are_removed(me, daemon, budget):
    me.cli(f"delegate --name lead --agent --spawn 1 {budget} {1.5 * COST:f} sleep 6000").ok()
    parent = me.as_parent("lead")
    parent.cli("delegate --name first --agent model; model").ok()
    settled(parent, "first")
    parent.cli("rm first").ok()
    parent.cli("delegate --name second --agent echo half > work; model; sleep 6000").ok()
    ask = me.await_ask("budget")
    assert ask["box"] == "lead" and len(daemon.model_requests) == 2
    me.cli("answer", ask["id"], "stop").ok()
    assert [it["status"] for it in settled(me, "lead", "second")] == ["cancelled"] * 2
    assert (
        me.json("show lead")["children_cost_usd"] == pytest.approx(2 * COST) and "+half" in me.cli("diff second").ok()
    )


def _busy_children(me, parent):
    parent.cli("delegate --name task echo half > work; sleep 6000").ok()
    parent.cli("new talk --image claude").ok()
    session = parent.cli("session start talk echo said > work; sleep 6000").ok().strip()
    parent.cli("session send", session, "sleep 6000").ok()
    for name in ("task", "talk"):
        me.eventually(lambda name=name: me.box(name)["state"] == "running" and me.guest(name).read("work"), "work")


def _assert_stopped_and_kept(me):
    assert [it["status"] for it in settled(me, "task", "talk")] == ["cancelled"] * 2
    assert "+half" in me.cli("diff task").ok() and me.ssh("talk", "cat work").ok() == "said\n"


@pytest.mark.parametrize("command", ["stop lead", "rm lead"])
def test_stopping_or_removing_the_parent_stops_its_children_and_keeps_their_work(me, parent, command):
    _busy_children(me, parent)
    me.cli(command).ok()
    _assert_stopped_and_kept(me)
    assert me.box("task")["parent"] == (None if command == "rm lead" else "lead")


@pytest.mark.parametrize("effects", range(1, 60, 4))
def test_a_removal_that_is_cut_short_still_stops_them(me, parent, daemon, effects):
    _busy_children(me, parent)
    daemon.kill_at = daemon.effects + effects
    me.cli("rm lead")
    daemon.kill_at = None
    daemon.kill()
    daemon.start()
    me.cli("rm lead")
    _assert_stopped_and_kept(me)


def test_removing_the_parent_cancels_a_child_that_waits_for_its_limit(me, parent, daemon):
    parent.cli("delegate --agent --wait-for-limit --name parked limit").ok()
    me.await_box("parked", status="rate-limited")
    me.cli("rm lead").ok()
    assert settled(me, "parked")[0]["status"] == "cancelled"


def test_children_keep_a_removed_parents_budget(me):
    me.cli("delegate --name lead --agent --spawn 2 --max-cost 5 sleep 6000").ok()
    parent = me.as_parent("lead")
    parent.cli("new free").ok()
    parent.cli("delegate --name capped --agent --max-cost 1 sleep 6000").ok()
    me.cli("rm lead").ok()
    assert [me.json("show", it)["max_cost"] for it in ("free", "capped")] == [5, 1]
