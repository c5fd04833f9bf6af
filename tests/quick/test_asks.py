"""Questions: asking, answering, their deadlines, and how long an answer lasts."""

import pytest

from tests.support.receipts import delegated, settled


def test_a_choice_is_answered_by_text_or_number_and_only_once(alice):
    with alice.start("asker", 'box-guest ask "Which port?" --options "2, Eighty, 443"') as asker:
        ask = alice.await_ask("Which port?")
        assert "  2) Eighty\n" in alice.cli("asks").ok()
        assert alice.box("asker")["status"] == "needs-you"
        alice.cli("answer", ask["id"], "eight").refused(4, "1) 2, 2) Eighty, 3) 443")
        alice.cli("answer", ask["id"], "3").ok()
        alice.cli("answer", ask["id"], "Eighty").refused(4, "already answered '443'")
        assert asker.result().ok() == "443\n"
    assert alice.box("asker")["status"] == "idle"


@pytest.mark.parametrize("restart", ["kill", "stop"])
def test_a_question_outlives_the_daemon_and_keeps_its_deadline(alice, daemon, restart):
    alice.cli("delegate --name job box-guest ask One; box-guest ask Two --timeout 60 --default none").ok()
    for question in ("One", "Two"):
        ask = alice.await_ask(question)
        getattr(daemon, restart)()
        daemon.sleep(40)
        daemon.start().sleep(5)
        assert alice.json("asks") == [ask]
        if question == "One":
            alice.cli("answer", ask["id"], "first").ok()
    daemon.sleep(20)
    assert alice.json("asks") == [] and settled(alice, "job")[0]["result"].splitlines()[::2] == ["first", "none"]
    alice.cli("answer", ask["id"], "late").refused(4, "timed out")


def leave_asked(person, words):
    """Returns the question, whose asker has been killed."""
    with person.start("asker", f"box-guest ask {words}"):
        ask = person.await_ask(words.split()[0])
    person.cli("restart asker").ok()
    return ask


def test_an_answer_waits_for_the_next_asker_and_is_used_once(alice):
    ask = leave_asked(alice, "Anyone")
    assert leave_asked(alice, "Anyone") == ask
    alice.cli("answer", ask["id"], "here").ok()
    assert alice.ssh("asker", "box-guest ask Anyone").ok() == "here\n"
    assert alice.ssh("asker", "box-guest ask Anyone --timeout 1").status == 124


@pytest.mark.parametrize(("hours", "status"), [(0.5, 0), (2, 124)])
def test_an_approval_that_nobody_came_for_lapses_after_an_hour(alice, daemon, hours, status):
    alice.cli("answer", leave_asked(alice, "Deploy --approve")["id"], "yes").ok()
    daemon.loop.skipped += hours * 3600
    assert alice.ssh("asker", "box-guest ask Deploy --approve --timeout 1").status == status


def test_a_question_with_no_asker_still_times_out(alice, daemon):
    leave_asked(alice, "Late --timeout 30")
    daemon.sleep(30)
    assert alice.json("asks") == []


def test_a_runs_questions_end_with_it(me):
    me.cli("delegate --name job box-guest ask Endless").ok()
    ask = me.await_ask("Endless")
    me.cli("stop job").ok()
    me.cli("answer", ask["id"], "late").refused(4, "was withdrawn")


def test_an_approval_given_to_one_run_is_not_left_for_the_next(me):
    me.start("box:claude", "box-guest agent box-guest ask --approve Deploy")
    ask = me.await_ask("Deploy")
    me.guest("box").jobs.popitem()[1].task.cancel()
    me.cli("answer", ask["id"], "yes").ok()
    me.cli("restart box").ok()
    me.cli("wait box")
    assert me.ssh("box", "box-guest ask --approve Deploy --timeout 1").status == 124


def test_the_receipt_has_the_questions_and_answers(me):
    me.cli("delegate --name job box-guest ask Sure; box-guest ask Really --timeout 1 --default no").ok()
    me.cli("answer", me.await_ask("Sure")["id"], "quite").ok()
    assert [(it["question"], it["answer"]) for it in settled(me, "job")[0]["run"]["asks"]] == [
        ("Sure", "quite"),
        ("Really", None),
    ]


def test_archiving_withdraws_what_was_left_open(me):
    delegated(me, "box-guest ask Forgotten & sleep 1")
    assert me.json("asks") == []


def test_open_questions_are_bounded(alice):
    with alice.start("busy", "".join(f"box-guest ask q{number} & " for number in range(32)) + "sleep 600"):
        alice.eventually(lambda: len(alice.json("asks")) == 32, "the questions")
        alice.ssh("busy", "box-guest ask more").refused(2, "already has 32 open questions")


@pytest.mark.parametrize("text", [" ", "x" * 65537], ids=["empty", "long"])
def test_a_bad_answer_leaves_the_question_open(alice, text):
    ask = leave_asked(alice, "What")
    alice.cli("answer", ask["id"], "-", stdin=text).refused(2, "1 to 65536")
    assert alice.json("asks") == [ask]


@pytest.mark.parametrize(("answer", "printed", "status"), [("Y", "yes\n", 0), ("no", "no\n", 1)])
def test_an_approval_is_yes_or_no(alice, answer, printed, status):
    with alice.start("asker", "box-guest ask --approve Deploy") as asker:
        ask = alice.await_ask("Deploy")
        alice.cli("answer", ask["id"], "maybe").refused(4)
        alice.cli("answer", ask["id"], answer).ok()
        result = asker.result()
    assert (result.out, result.status) == (printed, status)


def test_a_timeout_gives_the_default_but_never_an_approval(alice):
    assert alice.ssh("asker", "box-guest ask Colour --options red,blue --timeout 0.2 --default BLUE").ok() == "blue\n"
    result = alice.ssh("asker", "box-guest ask Deploy --approve --timeout 0.2")
    assert (result.status, result.out) == (124, "")
    assert alice.json("asks") == []


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        ("Deploy --approve --default yes", "silence never approves"),
        ("Pick --options a,b --default c", "not among the options"),
        ("Pick --options a", "2 to 32 options"),
        ("Pick --optoins a,b", "did you mean --options?"),
        ("Pick --options a b c d e", "quote the question"),
        ("Pick --timeout soon", "not a duration"),
        ("Pick --timeout 0", "cannot be 0"),
        ("", "empty"),
    ],
)
def test_a_bad_question_is_refused(alice, words, phrase):
    alice.ssh("asker", "true").ok()
    alice.ssh("asker", f"box-guest ask {words}").refused(2, phrase)
    assert alice.json("asks") == []


def test_an_impatient_asker_does_not_end_a_patient_ones_question(alice):
    with alice.start("asker", "box-guest ask Shared") as patient:
        ask = alice.await_ask("Shared")
        assert alice.ssh("asker", "box-guest ask Shared --timeout 0.2").status == 124
        alice.cli("answer", ask["id"], "at last").ok()
        assert patient.result().ok() == "at last\n"


def test_status_sets_what_ps_shows(alice):
    alice.ssh("asker", "box-guest status needs-you the tests are red").ok()
    assert alice.box("asker")["message"] == "the tests are red"
    assert "needs-you" in alice.cli("ps").ok()
    alice.ssh("asker", "box-guest status wroking").refused(2, "did you mean working?")
    alice.ssh("asker", "box-guest stauts done").refused(2, "did you mean status?")
