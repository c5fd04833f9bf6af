"""Task files that are applied at set times."""

from datetime import datetime

import pytest

from hopd.fleet.base.timetable import Timetable, parse_timing

FILE = '[[task]]\nkey = "flaky"\ntask = "echo ran"\n'
WITH_A_SLOW_TASK = f'{FILE}[[task]]\nkey = "slow"\ntask = "sleep 99999"\n'


def moment(text):
    return datetime.fromisoformat(text).timestamp()


def jump(daemon, text):
    """As when the host has slept, or its clock was set."""
    daemon.loop.skipped += moment(text) - daemon.loop.time_of_day()
    daemon.sleep(45)


def names(person):
    return [box["name"] for box in person.json("ps")]


@pytest.mark.parametrize(
    ("at", "days", "start", "expected"),
    [
        ("22:00", None, "2027-03-27T12:00Z", ["2027-03-27T21:00Z", "2027-03-28T20:00Z"]),
        ("02:30", None, "2027-03-27T12:00Z", ["2027-03-28T01:30Z", "2027-03-29T00:30Z"]),
        ("02:30", None, "2027-10-30T12:00Z", ["2027-10-31T00:30Z", "2027-11-01T01:30Z"]),
        ("2:00", "mon-fri", "2027-01-01T12:00Z", ["2027-01-04T01:00Z", "2027-01-05T01:00Z"]),
        ("00:00", "Sat, sunday", "2027-01-02T12:00Z", ["2027-01-02T23:00Z", "2027-01-08T23:00Z"]),
        ("09:00", "fri-mon", "2027-01-04T12:00Z", ["2027-01-08T08:00Z", "2027-01-09T08:00Z"]),
    ],
)
def test_a_time_of_day_comes_once_a_day_across_summer_time(at, days, start, expected):
    timetable = Timetable(parse_timing(None, at, days, "europe/berlin"))
    first = timetable.next_after(moment(start), 0)
    assert [first, timetable.next_after(first + 1, first)] == [*map(moment, expected)]


def test_the_hour_that_the_clocks_repeat_starts_its_tasks_once(alice, daemon):
    jump(daemon, "2037-10-24T23:00Z")
    alice.cli("schedule set nightly --at 02:30 --tz Europe/Berlin", stdin=FILE).ok()
    for time in ("00:29:50", "01:29:50", "02:30:00"):
        jump(daemon, f"2037-10-25T{time}Z")
    assert names(alice) == ["flaky-20371025-0230"] and alice.json("wait", *names(alice))[0]["result"] == "ran"


@pytest.mark.parametrize("restart", ["kill", "stop"])
def test_times_that_were_missed_are_made_up_for_once(alice, daemon, restart):
    jump(daemon, "2037-01-01T12:00Z")
    alice.cli("schedule set nightly --at 02:00 --tz UTC", stdin=FILE).ok()
    getattr(daemon, restart)()
    jump(daemon, "2037-01-05T08:00Z")
    for _ in range(2):
        daemon.start().sleep(100)
        assert names(alice) == ["flaky-20370105-0800"]
        getattr(daemon, restart)()
    daemon.start()
    assert alice.json("schedule ls")[0]["next_at"].startswith("2037-01-06T02:00")


def test_a_crash_at_any_point_of_a_due_schedule_starts_it_once(alice, daemon):
    alice.cli("schedule set often --every 1h", stdin=FILE).ok()
    for number, step in enumerate(range(1, 70, 3), 1):
        daemon.loop.skipped += 3600
        daemon.kill_at = daemon.effects + step
        daemon.sleep(40)
        daemon.kill_at = None
        (daemon.start() if daemon.is_dead else daemon).sleep(40)
        assert daemon.host.tasks_run.count("echo ran") == number


def test_run_starts_it_now_and_rm_leaves_its_boxes(alice, daemon):
    alice.cli("schedule set nightly --every 1d", stdin=FILE).ok()
    for _ in range(3):
        (box,) = alice.json("schedule run nightly")
        alice.cli("wait", box["name"]).ok()
    alice.cli("schedule rm nightly").ok()
    daemon.loop.skipped += 86400
    daemon.sleep(60)
    assert len(set(names(alice))) == 3 and alice.json("schedule ls") == []
    alice.cli("schedule run nightly").refused(3, "no schedule")


def test_a_schedule_that_cannot_start_says_why_and_goes_on(alice, daemon, notices):
    alice.cli("new source").ok()
    alice.cli("schedule set nightly --every 1h", stdin=f'{FILE}fork = "source"').ok()
    alice.cli("rm source").ok()
    daemon.loop.skipped += 3600
    daemon.sleep(60)
    assert "no box" in alice.cli("schedule ls").ok() and "started nothing" in alice.cli("digest").ok()
    assert ["no box" in it for it in notices()] == [True]
    alice.cli("new source").ok()
    daemon.loop.skipped += 3600
    daemon.sleep(60)
    assert len(names(alice)) == 2 and not alice.json("schedule ls")[0]["failure"]


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        ("", "give one of them"),
        ("--every 1h --at 02:00", "give one of them"),
        ("--every 6M", "months or minutes"),
        ("--at 2am", "24-hour"),
        ("--at 24:00", "24-hour"),
        ("--at 02:00 --days someday", "no day"),
        ("--at 02:00 --tz Europe/Berln", "did you mean Europe/Berlin?"),
    ],
)
def test_a_bad_time_is_refused(alice, words, phrase):
    alice.cli("schedule set nightly", words, stdin=FILE).refused(2, phrase)


def test_a_bad_file_is_refused_when_it_is_set(alice):
    alice.cli("schedule set nightly --every 1h", stdin=f"{FILE}agent = true").refused(4, "no agent credential")
    assert alice.json("schedule ls") == []


def an_hour_passes(daemon):
    daemon.loop.skipped += 3600
    daemon.sleep(60)


def runs_of(person, key):
    return [name for name in names(person) if name.startswith(key)]


def test_a_task_that_is_still_at_work_is_skipped_and_the_others_start(alice, daemon, notices):
    alice.cli("schedule set hourly --every 1h", stdin=WITH_A_SLOW_TASK).ok()
    an_hour_passes(daemon)
    daemon.kill()
    daemon.start()
    an_hour_passes(daemon)
    (slow,) = runs_of(alice, "slow")
    assert len(runs_of(alice, "flaky")) == 2
    (schedule,) = alice.json("schedule ls")
    assert [(skip["key"], skip["box"]) for skip in schedule["skipped"]] == [("slow", slow)]
    assert "skipped 1 task" in " ".join(alice.cli("schedule ls").ok().split())
    assert not schedule["failure"] and alice.json("digest")["failed_schedules"] == []
    assert not any("schedule" in notice for notice in notices())

    alice.cli("stop", slow).ok()
    an_hour_passes(daemon)
    assert len(runs_of(alice, "slow")) == 2 and alice.json("schedule ls")[0]["skipped"] == []
    assert f"The schedule hourly skipped slow, since {slow} was still at work" in alice.cli("digest").ok()
    assert alice.json("digest --since 30min")["skipped_tasks"] == []


def test_run_says_what_it_skipped_even_if_that_is_every_task(alice, daemon):
    alice.cli("schedule set daily --every 1d", stdin='[[task]]\nkey = "slow"\ntask = "sleep 99999"\ncopies = 2').ok()
    first, second = alice.json("schedule run daily")
    alice.cli("rm", first["name"]).ok()
    (skipped,) = alice.json("schedule run daily")
    assert (skipped["name"], skipped["created"], skipped["still_at_work"]) == (second["name"], False, True)
    assert "still at work, so its task was skipped" in alice.cli("schedule run daily").ok()
    alice.cli("rm", second["name"]).ok()
    assert [box["created"] for box in alice.json("schedule run daily")] == [True, True]


def test_only_a_schedules_own_runs_hold_it_back_and_overlap_lets_them_pass(alice):
    alice.cli("apply", stdin=WITH_A_SLOW_TASK).ok()
    for name in ("one", "other"):
        alice.cli("schedule set", name, "--every 1d", stdin=WITH_A_SLOW_TASK).ok()
        assert all(box["created"] for box in alice.json("schedule run", name))
    alice.cli("schedule set one --every 2d", stdin=WITH_A_SLOW_TASK).ok()
    assert alice.json("schedule run one")[-1]["still_at_work"]
    alice.cli("schedule set one --every 2d --overlap", stdin=WITH_A_SLOW_TASK).ok()
    assert all(box["created"] for box in alice.json("schedule run one"))
    assert [schedule["overlap"] for schedule in alice.json("schedule ls")] == [True, False]


def test_setting_a_schedule_again_postpones_it_only_if_its_period_changes(alice, daemon):
    for number in range(4):
        alice.cli("schedule set hourly --every 1h", stdin=f"# Version {number}\n{FILE}").ok()
        daemon.loop.skipped += 1000
        daemon.sleep(40)
    assert len(names(alice)) == 1
    (before,) = alice.json("schedule ls")
    alice.cli("schedule set hourly --every 60min", stdin=FILE).ok()
    assert alice.json("schedule ls") == [before]
    alice.cli("schedule set hourly --every 2h", stdin=FILE).ok()
    (longer,) = alice.json("schedule ls")
    assert moment(longer["next_at"]) == pytest.approx(daemon.loop.time_of_day() + 7200, abs=5)


@pytest.mark.parametrize(
    ("zone", "hint"),
    [
        ("GMT+2", "UTC+2 is Etc/GMT-2"),
        ("utc-05:00", "UTC-5 is Etc/GMT+5"),
        ("+05:30", "— name one such as Europe/Berlin\n"),
        ("PST", "America/Los_Angeles"),
        ("NZST", "— name one such as Europe/Berlin\n"),
        ("'new york'", "did you mean America/New_York?"),
        ("Europe/Berlinn", "did you mean Europe/Berlin?"),
    ],
)
def test_a_time_zone_that_is_suggested_is_the_one_that_was_meant(alice, zone, hint):
    alice.cli("schedule set nightly --at 02:00 --tz", zone, stdin=FILE).refused(2, hint)
