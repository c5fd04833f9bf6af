"""Finding tasks, and reading why they failed and how long they took."""

from tests.support.receipts import delegated, settled

FILE = '[[task]]\nkey = "lint"\ntask = "echo clean"\n'


def names(person, *options):
    return [box["name"] for box in person.json("ps", *options)]


def test_ps_finds_boxes_by_status_and_by_the_words_of_their_task_or_result(me):
    delegated(me, "--name good --label team=web echo Flaky RETRY mended")
    delegated(me, "--name bad -", stdin="echo retry; exit 1")
    delegated(me, "--name kept --keep echo Müller")
    me.cli("delegate --name slow sleep 9999").ok()
    me.await_box("slow", status="working")
    assert names(me, "--status failed --status working") == names(me, "--status failed,working") == ["bad", "slow"]
    assert names(me, "--search retry") == ["good", "bad"] and names(me, "--search MÜLLER") == ["kept"]
    assert names(me, "--search flaky retry --status done") == names(me, "--search 'retry flaky'") == ["good"]
    assert names(me, "--search done") == names(me, "--search web") == []
    assert "No box matches" in me.cli("ps --search nothing").err and "good" not in me.cli("ps --status failed").ok()
    me.cli("ps --status faild").refused(2, "failed")


def test_a_label_is_searched_for_as_a_whole(me, daemon):
    for team in ("web", "webapp"):
        delegated(me, f"--name old-{team} --label team={team} true")
        me.cli(f"new new-{team} --label team={team}").ok()
    found, _ = daemon.run(daemon.fleet.reports.most_urgent(me.principal, "team=web", 9, 0))
    assert sorted(box.name for box in found) == ["new-web", "old-web"]


def test_like_failures_are_one_entry_and_stopped_tasks_are_apart(me):
    for name, seconds in (("one", "0.31"), ("two", "1.2")):
        printed = f"echo '\x1b[31mTimeoutError: no reply in {seconds}s\x1b[0m'; echo 'make: *** [test] Error 1'; exit 2"
        delegated(me, "--name", name, "-", stdin=printed)
    me.cli("delegate --name slow sleep 9999").ok()
    me.cli("stop slow").ok()
    settled(me, "slow")
    digest, text = me.json("digest"), me.cli("digest").ok()
    assert [entry["failure_lines"] for entry in digest["failed"]] == [
        ["TimeoutError: no reply in 0.31s"],
        ["TimeoutError: no reply in 1.2s"],
    ]
    assert [entry["name"] for entry in digest["stopped"]] == ["slow"]
    assert "Failed (2)" in text and "and the same for two" in text and "Stopped (1)" in text
    assert "make:" not in text and "x1b" not in text


def test_a_tasks_time_is_that_of_all_its_attempts(me):
    delegated(me, "--name job sleep 100")
    me.cli("retry job").ok()
    settled(me, "job")
    assert 200 <= me.json("digest")["ready"][0]["seconds"] < 210
    assert "3m" in me.cli("wait job").ok() and me.json("show job --attempt 2")["run"]["earlier_seconds"] == 0


def test_a_paused_schedule_starts_nothing_and_makes_up_for_nothing(me, daemon):
    me.cli("schedule set hourly --every 1h", stdin=FILE).ok()
    assert "is paused" in me.cli("schedule pause hourly").ok()
    assert "is paused" in me.cli("schedule set hourly --every 1h", stdin=FILE).ok()
    daemon.sleep(2.5 * 3600)
    assert "paused" in me.cli("schedule ls").ok() and not me.json("schedule resume hourly")["is_paused"]
    daemon.sleep(60)
    assert names(me) == []
    daemon.sleep(1800)
    assert len(names(me)) == 1


def test_a_schedule_shows_its_file_and_its_batches(me):
    me.set_secret("DB_PASSWORD", "hunter2-hunter2")
    me.cli(
        "schedule set nightly --at 02:00", stdin=f'{FILE}[[task]]\nkey = "b"\ntask = "echo hunter2-hunter2; exit 1"'
    ).ok()
    started = [box["name"] for box in me.json("schedule run nightly")]
    settled(me, *started)
    (batch,) = me.json("schedule show nightly")["batches"]
    assert [(box["name"], box["status"]) for box in batch["boxes"]] == list(
        zip(started, ["done", "failed"], strict=True)
    )
    shown = me.cli("schedule show nightly").ok()
    assert f"{started[1]} (failed)" in shown and "hunter2" not in shown
    assert me.cli("schedule set copy --at 03:00", stdin=shown).ok() and me.json("schedule show copy")["tasks"] == 2


def test_a_long_wait_speaks_only_on_a_terminal(me):
    me.cli("project set app", stdin='setup = "echo installing"').ok()
    assert me.cli("project refresh app").err == ""
    for width in (80, None):
        (name,) = me.cli("delegate -", stdin="echo compiling; sleep 5").ok().split()
        waited = me.start("cli", "wait", name, width=width).result()
        assert (f"{name}: compiling" in waited.ok()) == ("\x1b" in waited.out + waited.err) == bool(width)
