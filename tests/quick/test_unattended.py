"""What keeps a task from waiting until morning, and the digest that is read then."""

import pytest

from tests.support.receipts import delegated, settled


@pytest.mark.parametrize("restart", [None, "kill", "stop"])
def test_parked_boxes_sleep_and_return_at_the_reset_some_seconds_apart(me, daemon, restart):
    reset = daemon.loop.time_of_day() + 200
    names = me.cli(f"delegate --agent --wait-for-limit --copies 4 touch half; limit {reset}").ok().split()
    for name in names:
        me.await_box(name, state="suspended")
    assert not daemon.host.running and len(me.json("digest")["working"]) == 4
    if restart:
        getattr(daemon, restart)()
        daemon.start()
    boxes = settled(me, *names)
    assert {(box["status"], box["state"], len(box["run"]["files"])) for box in boxes} == {("done", "archived", 1)}
    returns = sorted(it["at"] for it in daemon.host.launches[4:])
    assert reset < returns[0] and len({int(time) for time in returns}) == 4


def test_a_parked_box_can_be_stopped(me, daemon):
    me.cli("delegate --agent --name job --wait-for-limit touch half; limit").ok()
    me.await_box("job", state="suspended")
    me.cli("stop job").ok()
    assert me.box("job")["status"] == "cancelled" and "half" in me.cli("diff job").ok()


@pytest.mark.parametrize(
    ("question", "answer"),
    [("--default blue Colour", "blue"), ("--approve Deploy", "no"), ("Colour", "Use your own judgement")],
)
@pytest.mark.parametrize("restart", [None, "kill"])
def test_a_question_is_settled_when_its_time_is_up(me, daemon, question, answer, restart):
    me.cli("delegate --name job --answer-within 2m box-guest ask", question, "> answer; true").ok()
    me.await_ask(question.split()[-1])
    daemon.sleep(100)
    if restart:
        daemon.kill()
        daemon.start()
    assert len(me.json("asks")) == 1
    assert settled(me, "job")[0]["status"] == "done" and answer in me.cli("diff job").ok()


@pytest.mark.daemon(idle_suspend="30s")
def test_a_box_that_slept_over_its_question_is_woken_for_the_deadline(me):
    me.cli("delegate --name job --answer-within 4m box-guest ask Colour").ok()
    me.await_box("job", state="suspended")
    assert "own judgement" in settled(me, "job")[0]["result"]


def test_the_daemons_own_question_is_refused(me, daemon):
    box = delegated(me, "--agent --answer-within 1m --max-cost 0.0001 model; model; sleep 600")
    assert box["status"] == "cancelled" and len(daemon.model_requests) == 1


@pytest.mark.parametrize(
    ("task", "is_stalled"),
    [
        ("sleep 600", True),
        ("hang", True),
        ("sleep 50; model; sleep 50; model; sleep 600", False),
        ("sleep 50; echo alive; sleep 50; echo alive; sleep 600", False),
        ("box-guest ask Colour", False),
    ],
)
def test_a_silent_run_needs_its_owner(me, daemon, notices, task, is_stalled):
    me.cli("delegate --agent --name job --stall 1m", task).ok()
    daemon.sleep(100)
    assert ("no output or model request" in me.box("job")["message"]) == is_stalled
    assert sum("no output" in it for it in notices()) == is_stalled


def test_a_stall_ends_with_the_next_sign_of_life(me):
    me.cli("delegate --name job --stall 1m sleep 100; echo back; sleep 50").ok()
    me.await_box("job", status="needs-you")
    me.await_box("job", status="working")
    assert settled(me, "job")[0]["message"] == ""


def test_only_agents_stall_by_default(me, daemon):
    me.cli("delegate --agent --name agent sleep 4000").ok()
    me.cli("delegate --name shell sleep 4000").ok()
    daemon.sleep(1850)
    assert [box["status"] for box in me.json("ps")] == ["needs-you", "working"]


def test_the_digest_sorts_the_night(me, daemon):
    assert me.cli("digest").ok() == "Nothing has run in the last 1 day.\n"
    delegated(me, "--name old true")
    daemon.loop.skipped += 2 * 86400
    good = delegated(me, "--agent --name good --label night=1 touch repository; model; say Fixed it")
    delegated(me, "--name bad --check echo 2 tests failed; exit 1 -- true")
    me.cli("delegate --name busy sleep 600").ok()
    me.cli("delegate --name curious box-guest ask Colour").ok()
    me.cli("new idle").ok()
    ask = me.await_ask("Colour")
    assert me.cli("digest").ok().splitlines() == [
        "Needs you (1)",
        "  curious  Colour",
        f"      answer {ask['id']} …",
        "Failed (1)",
        "  bad  failed: the check `echo 2 tests failed; exit 1` exited with",
        "      status 1: 2 tests failed",
        "      the base fails too",
        "Ready (1)",
        "  good  1 file: Fixed it",
        f"      not checked, at {good['run']['head_commit'][:12]}",
        "      git fetch good@localhost:app hopd/good",
        "Still at work (1)",
        "  busy  sleep 600",
        "Cost: $0.0004",
    ]
    assert [it["name"] for it in me.json("digest --since 3d")["ready"]] == ["old", "good"]
    assert me.json("digest --label night=1")["failed"] == []
