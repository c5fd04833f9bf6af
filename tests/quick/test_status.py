"""A box's status and message follow from its work. What it says of itself cannot make them untrue."""

import pytest

from tests.support.receipts import delegated, settled

REPORTS = ("idle", "done", "working", "needs-you")


def shown(person, name):
    return person.box(name)["status"], person.box(name)["message"]


@pytest.mark.parametrize("report", REPORTS)
def test_a_box_with_no_work_has_the_status_that_it_reports(alice, report):
    alice.ssh("box", "box-guest status", report, "in its words").ok()
    assert shown(alice, "box") == (report, "in its words")


@pytest.mark.parametrize("report", REPORTS)
@pytest.mark.parametrize(
    ("words", "status"),
    [
        ("exit 3", "failed"),
        ("--check false -- true", "failed"),
        ("--timeout 1 sleep 9", "timed-out"),
        ("--agent limit", "rate-limited"),
    ],
)
def test_no_report_makes_a_failed_task_look_good(me, words, status, report):
    reason = delegated(me, "--name h --keep", words)["message"]
    me.ssh("h", "box-guest status", report, "all is well").ok()
    assert shown(me, "h") == (status, f"{reason}; all is well") and me.cli("wait h").status == 1


@pytest.mark.parametrize("report", REPORTS)
def test_no_report_makes_a_failed_run_look_good(me, report):
    assert me.ssh("box:claude", "box-guest agent exit 1").status == 1
    me.ssh("box", "box-guest status", report).ok()
    assert shown(me, "box") == ("failed", "it failed with 1") and me.cli("wait box").status == 1


def test_a_question_left_open_does_not_make_wait_succeed(me):
    delegated(me, "--name h --keep exit 3")
    with me.start("h", "box-guest ask Well"):
        me.await_ask("Well")
        assert shown(me, "h") == ("needs-you", "Well") and me.cli("wait h").status == 1


def test_a_run_that_a_failing_task_starts_does_not_hide_its_failure(me):
    me.cli("delegate --name h --agent --keep box-guest agent sleep 9 & sleep 1; exit 1").ok()
    assert settled(me, "h")[0]["status"] == "failed"


def test_of_runs_that_overlap_a_failure_shows_whichever_ends_first(me):
    for first, second in (("sleep 9; exit 1", "true"), ("sleep 9", "exit 1")):
        with me.start("box:claude", f"box-guest agent '{first}'") as slow:
            me.await_box("box", status="working")
            me.ssh("box", "box-guest agent", second)
            slow.result()
        assert me.box("box")["status"] == "failed"


def test_a_box_cannot_stand_in_for_its_own_check(me):
    me.cli("delegate --name h --agent --check false -- sleep 5").ok()
    me.await_box("h", log=True)
    me.run_in(
        "h",
        op="agent.start",
        key="check 1",
        task="true",
        cwd="/home/dev",
        env={},
        tools=None,
        model=None,
        effort=None,
        out=None,
    )
    assert settled(me, "h")[0]["status"] == "failed"


@pytest.mark.parametrize("task", ["exit 1", "--check false -- touch work"])
def test_no_other_run_hides_the_failure_of_a_task(me, task):
    message = delegated(me, "--name h --agent --keep", task)["message"]
    me.ssh("h", "box-guest agent true").ok()
    assert shown(me, "h") == ("failed", message) and me.cli("wait h").status == 1


@pytest.mark.parametrize("report", REPORTS)
def test_a_report_cannot_end_work_that_is_under_way(me, report):
    me.cli("delegate --name h box-guest status", report, "halfway; sleep 600").ok()
    assert me.await_box("h", message="halfway")["status"] == (report if report == "needs-you" else "working")
    me.cli("wait h --timeout 5").refused(124)


def test_a_report_cannot_hide_an_open_question(alice):
    with alice.start("box", "box-guest ask Which"):
        alice.await_ask("Which")
        alice.ssh("box", "box-guest status done all good").ok()
        assert shown(alice, "box") == ("needs-you", "Which")


def test_a_new_run_clears_the_last_report_and_the_same_report_can_be_made_again(me):
    for _ in range(2):
        me.ssh("box:claude", "box-guest status needs-you look").ok()
        assert shown(me, "box") == ("needs-you", "look")
        me.ssh("box", "box-guest agent true").ok()
        assert shown(me, "box") == ("done", "")


@pytest.mark.parametrize("way", ["own", "delegated", "checked", "turn"])
def test_what_an_agent_needed_when_it_ended_is_in_ps_the_receipt_and_the_notice(me, notices, way):
    task = "box-guest status needs-you cannot push"
    if way in ("own", "turn"):
        me.ssh("h:claude", "box-guest agent", task if way == "own" else "true").ok()
        if way == "turn":
            me.cli("session start h", task).ok()
    else:
        me.cli("delegate --name h --agent", "--check true --" * (way == "checked"), task).ok()
    (box,) = settled(me, "h")
    assert (box["status"], box["message"], box["run"]["last_message"]) == ("done", "cannot push", "cannot push")
    assert "cannot push" in me.cli("ps").ok() and "needs you  cannot push" in me.cli("show h").ok()
    assert notices()[-1].startswith("h: done\ncannot push\n")


def test_a_need_that_was_taken_back_is_not_kept(me):
    box = delegated(me, "box-guest status needs-you stuck; box-guest status working")
    assert (box["message"], box["run"]["last_message"]) == ("", "")


def test_a_failure_keeps_both_its_reason_and_the_need(me):
    box = delegated(me, "box-guest status needs-you no token; exit 2")
    assert box["message"] == "the command exited with status 2; no token"


def test_a_box_that_is_off_says_why_until_it_is_started(alice):
    assert alice.ssh("box", "sudo poweroff").status == 125
    assert alice.await_box("box", state="off")["message"] == "the box was powered off"
    assert "from its disk (the box was powered off)" in alice.ssh("box", "true").err and shown(alice, "box") == (
        "idle",
        "",
    )


def test_the_dashboard_ranks_by_the_same_status(me, daemon):
    delegated(me, "--name old exit 1")
    me.ssh("quiet", "true").ok()
    me.cli("delegate --name busy sleep 600").ok()
    me.ssh("chat:claude", "true").ok()
    me.cli("session start chat say Which?").ok()
    me.cli("wait chat").ok()

    def page(search="", limit=9, skip=0):
        boxes, counts = daemon.run(daemon.fleet.reports.most_urgent(me.principal, search, limit, skip))
        return [box.name for box in boxes], counts

    assert page() == (["chat", "busy", "quiet", "old"], [1, 1, 2]) and page(limit=2, skip=2)[0] == ["quiet", "old"]
    assert [page(word)[0] for word in ("failed", "needs-you", "working")] == [["old"], ["chat"], ["busy"]]
