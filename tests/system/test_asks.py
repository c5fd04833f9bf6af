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
