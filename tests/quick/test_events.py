"""A write wakes only those who watch what it changed."""

import gc

import pytest

from hopd.core.errors import UnavailableError
from hopd.fleet.base.events import Events, Topic
from tests.support.receipts import delegated


def queries_during(daemon, work):
    seen = []
    daemon.on_effect = seen.append
    work()
    daemon.sleep(0.9)
    daemon.on_effect = lambda _: None
    return [
        it for it in seen if it.startswith("SELECT") and not ("data_version" in it or "removed_at IS NULL ORDER" in it)
    ]


@pytest.mark.parametrize(
    "follower", ["wait slow", "log slow --follow", "asks --follow", "session log --follow {session}"]
)
@pytest.mark.parametrize("writer", ["me", "newcomer"])
def test_a_report_from_one_box_costs_nothing_for_the_followers_of_another(request, me, daemon, follower, writer):
    writer = request.getfixturevalue(writer)
    me.ssh("slow:claude", "true").ok()
    session = me.cli("session start slow sleep 600").ok().strip()
    writer.ssh("noisy", "true").ok()
    daemon.sleep(3)

    def cost(message):
        return queries_during(daemon, lambda: writer.run_in("noisy", op="status", status="working", message=message))

    alone = cost("one")
    with me.start("cli", follower.format(session=session)):
        daemon.sleep(3)
        assert cost("two") == alone


def test_a_report_wakes_none_of_the_daemons_own_loops(alice, daemon):
    alice.ssh("box", "true").ok()
    daemon.sleep(3)
    who = alice.principal
    box = daemon.run(daemon.fleet.boxes.find(who, "box"))
    seen = queries_during(daemon, lambda: daemon.run(daemon.fleet.surfaces.publish(who, box, "page", b"hi")))
    assert [it for it in seen if "surfaces" not in it and "FROM boxes WHERE id" not in it] == []


def test_a_topic_that_nobody_watches_any_more_takes_no_memory():
    events = Events()
    kept = events.watch(Topic.box("kept"), Topic.user(1))
    for number in range(100):
        events.watch(Topic.box(str(number)), Topic.user(1))
    gc.collect()
    assert len(events._watches) == 2
    events.publish(Topic.box("other"))
    assert not kept.is_set()
    events.publish(Topic.user(1))
    assert kept.is_set()


def test_each_ending_sends_one_notice(me, notices):
    delegated(me, "--name job --check false -- echo out")
    me.ssh("own:claude", "box-guest agent say hello").ok()
    assert [it.splitlines()[:2] for it in notices()] == [
        ["job: failed", "the check `false` exited with status 1"],
        ["own: done", "hello"],
    ]


def test_a_notice_waits_out_a_dead_webhook_and_a_restart(me, daemon, notices):
    daemon.webhooks.failure = UnavailableError("the webhook answered 503")
    delegated(me, "--name job echo out")
    assert notices() == [] and me.json("notify show")["failure"] == "the webhook answered 503"
    daemon.kill()
    daemon.webhooks.failure = None
    daemon.start()
    assert [it.splitlines()[0] for it in notices()] == ["job: done"] and me.json("notify show")["failure"] is None


def test_a_question_that_has_been_answered_is_not_posted_late(me, daemon, notices):
    daemon.webhooks.failure = UnavailableError("the webhook answered 503")
    with me.start("box", "box-guest ask Quick"):
        me.cli("answer", me.await_ask("Quick")["id"], "yes").ok()
    daemon.webhooks.failure = None
    assert notices() == []


def test_a_box_cannot_page_its_owner_more_than_once_a_minute(me, notices):
    me.ssh(
        "box", "box-guest status needs-you 1; box-guest status needs-you 2; sleep 61; box-guest status needs-you 3"
    ).ok()
    assert [it.splitlines()[1] for it in notices()] == ["1", "3"]
