"""`new` and its options, and the deadlines."""

import os
import shutil

from tests.support.daemon import finished, run
from tests.support.waiting import eventually

# pip waits for ever to read its settings from a terminal.
STUCK = "--env PIP_CONFIG_FILE=/dev/ptmx --pip tiny"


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
