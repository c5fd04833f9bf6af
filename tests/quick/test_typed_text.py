"""What runs is exactly what was typed. Only what is shown or stored in the clear is masked."""

import sqlite3
from contextlib import closing

import pytest

from hopd.store import rotation
from tests.support.receipts import delegated, settled

KEY = "-----BEGIN MADE-UP KEY-----\nbody-of-the-made-up-key\n-----END MADE-UP KEY-----"
TEXTS = {
    "one line of a long secret": "-----BEGIN MADE-UP KEY-----",
    "another workspace's secret": "postgres",
    "a secret that stays out of the box": "for-one-host",
    "a secret of the box's": "hunter2",
    "a secret, escaped": "back\\\\slash",
    "a mask, typed": "[secret:WORD]",
}
texts = pytest.mark.parametrize("text", TEXTS.values(), ids=TEXTS)


@pytest.fixture(autouse=True)
def secrets(me, daemon):
    for name, value, *options in (
        ("KEY", KEY),
        ("DB_PASSWORD", "postgres", "-w other"),
        ("BOUND", "for-one-host", "--host example.org"),
        ("WORD", "hunter2"),
        ("SLASH", "back\\slash"),
    ):
        me.set_secret(name, value, *options)
    yield
    stored = daemon.stored_bytes()
    assert [
        word for word in ("MADE-UP", "body-of", "postgres", "for-one-host", "hunter2") if word.encode() in stored
    ] == []


@texts
def test_a_task_and_its_check(me, daemon, text):
    me.cli(f"delegate --name job --check true {text} 2 -- true {text} 1").ok()
    daemon.kill()
    daemon.start()
    (box,) = settled(me, "job")
    assert daemon.host.tasks_run == [f"true {text} 1", f"true {text} 2"]
    assert box["task"].startswith("true [secret:") and box["run"]["check"]["command"].startswith("true [secret:")


@texts
def test_a_turn_and_a_continue(me, daemon, text):
    delegated(me, "--name job --agent --keep true")
    me.cli(f"continue job about {text}").ok()
    me.cli("wait job").ok()
    session = me.cli(f"session start job first {text}").ok().strip()
    me.cli("session send", session, f"second {text}").ok()
    daemon.kill()
    daemon.start()
    me.cli("wait job").ok()
    assert daemon.host.tasks_run[1:] == [f"{word} {text}" for word in ("about", "first", "second")]
    assert "> second [secret:" in me.cli("session log", session).ok()


@texts
def test_an_answer(me, text):
    with me.start("box", "box-guest ask What") as asker:
        assert "[secret:" in me.cli("answer", me.await_ask("What")["id"], "-", stdin=f"use {text}").ok()
        assert asker.result().ok() == f"use {text}\n"


@pytest.mark.parametrize("answer", ["postgres", "POSTGRES", "1", "[secret:DB_PASSWORD]"])
def test_an_option_however_it_is_chosen(me, answer):
    with me.start("box", "box-guest ask Database --options postgres,sqlite") as asker:
        ask = me.await_ask("Database")
        assert ask["options"] == ["[secret:DB_PASSWORD]", "sqlite"]
        assert "postgres" not in me.cli("answer", ask["id"], "mysql").err
        me.cli("answer", ask["id"], answer).ok()
        assert asker.result().ok() == "postgres\n"


def test_options_that_look_the_same_once_masked_stay_apart(me, daemon):
    first, _, last = KEY.splitlines()
    with me.start("box", f"box-guest ask Line --options 'a {first},a {last}'") as asker:
        daemon.run(daemon.fleet.inbox.answer(me.principal, me.await_ask("Line")["id"], "", option=1))
        assert asker.result().ok() == f"a {last}\n"


@texts
def test_a_result_that_is_written_to_a_file(me, text):
    me.ssh("box:claude", f"""box-guest agent --out result "say '{text.replace(chr(92), 2 * chr(92))}'" """).ok()
    assert me.guest("box").read("result") == f"{text}\n" and "[secret:" in me.box("box")["result"]


def test_a_task_is_still_exact_after_its_secret_has_changed_and_the_key_is_rotated(me, daemon):
    daemon.free_disk = 0
    me.cli("delegate --name job true hunter2").ok()
    me.set_secret("WORD", "another")
    daemon.stop()
    rotation.rotate_key(daemon.layout)
    daemon.free_disk = 100 << 30
    daemon.start()
    assert settled(me, "job")[0]["status"] == "done" and daemon.host.tasks_run == ["true hunter2"]


def test_a_task_whose_key_is_lost_fails_rather_than_run_masked(me, daemon):
    daemon.free_disk = 0
    me.cli("delegate --name job true hunter2").ok()
    daemon.stop()
    daemon.layout.sealing_key.unlink()
    rotation.drop_unopenable(daemon.layout)
    daemon.free_disk = 100 << 30
    daemon.start()
    assert "key that has been lost" in settled(me, "job")[0]["message"] and daemon.host.tasks_run == []


def test_a_task_that_an_older_release_queued_gets_back_only_one_line_values(me, daemon):
    daemon.free_disk = 0
    me.cli("delegate --name job true hunter2 -----BEGIN MADE-UP KEY-----").ok()
    daemon.stop()
    with closing(sqlite3.connect(daemon.layout.database)) as database, database:
        database.execute("UPDATE attempts SET sealed_prompt = NULL")
        database.execute("INSERT INTO pending_upgrades VALUES ('typed text')")
    daemon.free_disk = 100 << 30
    daemon.start()
    settled(me, "job")
    assert daemon.host.tasks_run == ["true hunter2 [secret:KEY]"]


def test_half_a_character_from_a_box_is_replaced_where_it_enters(me):
    me.ssh("box:claude", "true").ok()
    me.run_in("box", op="status", status="working", message="a\ud800b")
    assert me.box("box")["message"] == "a\ufffdb"
    me.guest("box").write("broken", "x\ud800y")
    me.ssh("box", "box-guest agent recite broken").ok()
    assert me.box("box")["result"] == "x\ufffdy" and "x\ufffdy" in me.cli("log box").ok()
