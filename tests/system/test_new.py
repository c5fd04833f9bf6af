"""`new` and its options, and the deadlines."""

import os
import shutil
import signal

import pytest

from tests.support.daemon import finished, run
from tests.support.waiting import eventually

# pip waits for ever to read its settings from a terminal.
STUCK = "--env PIP_CONFIG_FILE=/dev/ptmx --pip tiny"


def test_labels_env_and_show(alice):
    made = alice.json("new Web -w shop --size small --label team=a --label tier=web --env GREETING='hi there' --ttl 1h")
    alice.cli("new db --label team=a").ok()
    assert (made["name"], made["state"], made["labels"]) == ("web", "running", {"team": "a", "tier": "web"})
    assert [box["name"] for box in alice.json("ps --label team=a")] == ["web", "db"]
    assert alice.json("ps --label team=a --label tier=web") == [made]
    assert alice.ssh("web", "echo $GREETING").ok() == "hi there\n"
    shown = alice.json("show", made["id"])
    assert made.items() <= shown.items() and (shown["egress"], shown["run"]) == ("none", None)
    assert shown["suspend_at"] > shown["created_at"] and "suspends" in alice.cli("show web").ok()
    alice.cli("new web").refused(4, "already a box")


@pytest.mark.parametrize(
    ("words", "status", "phrase"),
    [
        ("new x --label team", 2, "KEY=VALUE"),
        ("new x --env ANTHROPIC_API_KEY=sk", 2, "secret set"),
        ("new x --ttl soon", 2, "not a duration"),
        ("new x --ttl 1h --always-on", 2, "contradict"),
        ("new x --delete-after 0", 2, "cannot be 0"),
        ("new x --egress opne", 2, "did you mean open?"),
        ("new x --image bse", 3, "did you mean base?"),
        ("new x --snapshot gone", 3, "no snapshot"),
        ("new x:base", 2, "not a valid box name"),
        ("extend x", 2, "--ttl"),
    ],
)
def test_a_bad_order_makes_nothing(newcomer, words, status, phrase):
    newcomer.cli(words).refused(status, phrase)
    assert newcomer.json("ps") == []


def test_a_ttl_suspends_even_a_box_in_use_and_extend_moves_it(alice):
    alice.cli("new timed --ttl 1h").ok()
    with alice.start("timed", "echo in; sleep 600") as client:
        client.stdout.readline()
        alice.cli("extend timed --ttl 0.2").ok()
        assert b"--ttl" in client.stderr.readline()
    alice.await_box("timed", state="suspended")
    alice.cli("resume timed").ok()
    alice.cli("extend timed --always-on").ok()
    shown = alice.json("show timed")
    assert (shown["state"], shown["always_on"], shown["suspend_at"]) == ("running", True, None)


def test_delete_after_holds_across_a_dead_client_and_a_dead_daemon(alice, daemon):
    with alice.start("cli", "new doomed --delete-after 5") as client:
        assert b"making doomed" in client.stderr.readline()
    eventually(
        lambda: '"delete_at": "' in alice.cli("show doomed --json").out or "removed a box" in daemon.log, "it be made"
    )
    daemon.stop(signal.SIGKILL)
    daemon.start()
    daemon.await_log("removed a box")
    assert alice.box("doomed") is None


def test_rm_ends_a_box_whose_machine_is_only_just_being_launched(own_daemon, tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    (tmp_path / "unshare").write_text(f'#!/bin/sh\nread _ < {gate}\nexec {shutil.which("unshare")} "$@"\n')
    (tmp_path / "unshare").chmod(0o755)
    daemon = own_daemon("--driver", "container")
    daemon.env["PATH"] = f"{tmp_path}:{daemon.env['PATH']}"
    person = daemon.start().person("alice")
    with person.start("cli", "new late", STUCK) as making:
        with open(gate, "w") as held, person.start("cli", "rm late") as removing:
            eventually(lambda: not person.box("late"), "the removal begin")
            print(file=held, flush=True)
            finished(removing).ok()
        assert "late was removed" in finished(making).err and not daemon.machine_processes()


def test_a_box_that_is_slow_to_be_made_from_a_snapshot_holds_up_no_other(newcomer):
    newcomer.cli("new source").ok()
    newcomer.cli("snapshot save source saved").ok()
    with newcomer.start("cli", "new slow --snapshot saved", STUCK):
        newcomer.await_box("slow", state="running")
        newcomer.cli("new quick --snapshot saved").ok()
        with newcomer.start("cli", "snapshot rm saved") as removing:
            newcomer.cli("rm slow").ok()
            finished(removing).ok()
    assert newcomer.json("snapshot ls") == []


def test_a_full_disk_is_a_clear_error_and_leaves_the_name_free(own_daemon):
    daemon = own_daemon("--driver", "container")
    daemon.state.mkdir()
    run("mount", "-t", "tmpfs", "-o", "size=20m,nodev,nosuid", "small", daemon.state).ok()
    try:
        person = daemon.start().person("alice")
        person.cli("new wanted").refused(75, "disk is full")
        assert person.json("ps") == []
        run("mount", "-o", "remount,size=2g", daemon.state).ok()
        person.cli("new wanted").ok()
        assert daemon.stop() == 0
    finally:
        run("umount", "--lazy", daemon.state).ok()
