"""box-guest ask and status, and the owner's asks and answer."""

import json

import pytest

from tests.support.daemon import finished


def test_a_choice_is_answered_by_text_or_number_and_only_once(alice):
    with alice.start("asker", 'box-guest ask "Which port?" --options "2, Eighty, 443"') as asker:
        ask = alice.await_ask("Which port?")
        assert "  2) Eighty\n" in alice.cli("asks").ok()
        assert alice.box("asker")["status"] == "needs-you"
        alice.cli("answer", ask["id"], "eight").refused(4, "1) 2, 2) Eighty, 3) 443")
        alice.cli("answer", ask["id"], "3").ok()
        alice.cli("answer", ask["id"], "Eighty").refused(4, "already answered '443'")
        assert finished(asker).ok() == "443\n"
    assert alice.box("asker")["status"] == "idle"


@pytest.mark.parametrize(
    ("words", "stdin", "answer"),
    [
        (['it\'s  (a) --json; "b"'], "", 'it\'s  (a) --json; "b"'),
        (["'quoted twice'"], "", "quoted twice"),
        (["-5", "degrees"], "", "-5 degrees"),
        (["-"], "two\nlines\n", "two\nlines"),
    ],
)
def test_free_text_arrives_as_it_was_typed(alice, words, stdin, answer):
    with alice.start("asker", "box-guest ask What now") as asker:
        alice.cli("answer", alice.await_ask("What now")["id"], *words, stdin=stdin).ok()
        assert finished(asker).ok() == answer + "\n"


@pytest.mark.parametrize(("answer", "printed", "status"), [("Y", "yes\n", 0), ("no", "no\n", 1)])
def test_an_approval_is_yes_or_no(alice, answer, printed, status):
    with alice.start("asker", "box-guest ask --approve Deploy") as asker:
        ask = alice.await_ask("Deploy")
        alice.cli("answer", ask["id"], "maybe").refused(4)
        alice.cli("answer", ask["id"], answer).ok()
        result = finished(asker)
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


def test_a_question_and_its_answer_outlive_the_asker(alice):
    def ask_and_die():
        with alice.start("asker", "echo $$; exec box-guest ask Anyone") as asker:
            pid = int(asker.stdout.readline())
            ask = alice.await_ask("Anyone")
            alice.ssh("asker", "kill -KILL", pid).ok()
            assert finished(asker).status == 255
        return ask

    ask = ask_and_die()
    assert ask_and_die() == ask and alice.json("asks") == [ask]
    alice.cli("answer", ask["id"], "here").ok()
    assert alice.ssh("asker", "box-guest ask Anyone").ok() == "here\n"
    assert alice.ssh("asker", "box-guest ask Anyone --timeout 0.2").status == 124


def test_an_impatient_asker_does_not_end_a_patient_ones_question(alice):
    with alice.start("asker", "box-guest ask Shared") as patient:
        ask = alice.await_ask("Shared")
        assert alice.ssh("asker", "box-guest ask Shared --timeout 0.2").status == 124
        alice.cli("answer", ask["id"], "at last").ok()
        assert finished(patient).ok() == "at last\n"


def test_an_option_that_is_also_a_secret_is_masked_for_all_but_the_asker(alice, daemon):
    alice.set_secret("DB_USER", "postgres")
    with alice.start("asker", "box-guest ask Database --options postgres,sqlite") as asker:
        alice.cli("answer", alice.await_ask("Database")["id"], "postgres").ok()
        assert finished(asker).ok() == "postgres\n"
    assert b"postgres" not in daemon.stored_bytes()


def test_follow_shows_new_questions_escaped(alice):
    with alice.start("cli", "asks --follow --json") as follower:
        assert follower.stdout.readline() == b"[]\n"
        with alice.start("asker", "box-guest ask $'Evil\\e[2J\\nq1  other'") as asker:
            (ask,) = json.loads(follower.stdout.readline())
            assert "  | Evil\\x1b[2J\n  | q1  other\n" in alice.cli("asks").ok()
            alice.cli("answer", ask["id"], "no").ok()
            finished(asker).ok()


def test_another_user_sees_and_reaches_nothing(alice, newcomer):
    alice.set_secret("ALICES", "hers alone")
    with alice.start("asker", "box-guest ask Private") as asker:
        ask, box = alice.await_ask("Private"), alice.box("asker")
        assert newcomer.json("ps") == newcomer.json("asks") == newcomer.json("secret ls") == []
        newcomer.cli("answer", ask["id"], "mine").refused(3)
        newcomer.cli("secret rm ALICES").refused(3)
        for command in ("log", "stop", "rm"):
            for reference in (box["name"], box["id"]):
                newcomer.cli(command, reference).refused(3, "there is no box")
        newcomer.ssh(box["id"], "true").refused(125, "there is no box")
        assert newcomer.ssh("asker", "echo ${ALICES-unset}; pgrep -c box-guest || true").ok() == "unset\n0\n"
        alice.cli("answer", ask["id"], "ok").ok()
        assert finished(asker).ok() == "ok\n"
    newcomer.cli("rm asker").ok()
    assert alice.box("asker")["state"] == "running"


def test_status_sets_what_ps_shows(alice):
    alice.ssh("asker", "box-guest status needs-you the tests are red").ok()
    assert alice.box("asker")["message"] == "the tests are red"
    assert "needs-you" in alice.cli("ps").ok()
    alice.ssh("asker", "box-guest status wroking").refused(2, "did you mean working?")
    alice.ssh("asker", "box-guest stauts done").refused(2, "did you mean status?")
