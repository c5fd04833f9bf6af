"""VMs that a release left behind, under today's code. The release is taken from git's history."""

import signal

import pytest

from tests.support import wheels
from tests.support.daemon import HOPD
from tests.support.scenarios import LEAVE_MARKS, has_its_marks

pytestmark = pytest.mark.extended

WITHOUT_A_HARDWARE_RECORD = ("2d93dae", "270d932")


@pytest.mark.parametrize("release", wheels.RELEASES)
def test_a_releases_suspended_snapshotted_and_running_vms_keep_their_processes(own_daemon, tmp_path, release):
    daemon = own_daemon(command=wheels.install_release(tmp_path, release)).start()
    person = daemon.stranger("alice")
    daemon.hopd("user", "add", "alice", "--key", f"{person.key}.pub").ok()
    person.ssh("asleep::small", LEAVE_MARKS).ok()
    for command in ("snapshot save asleep golden", "fork asleep running", "suspend asleep"):
        person.cli(command).ok()
    devices = (daemon.state / "boxes" / person.box("asleep")["id"] / "devices").read_bytes()
    assert (devices[3:9] == b" qemu-") == (release in WITHOUT_A_HARDWARE_RECORD)
    daemon.stop(signal.SIGKILL)

    daemon.command = HOPD
    daemon.start()
    for command in ("new restored --snapshot golden", "new again --snapshot golden"):
        person.cli(command).ok()
    with_their_processes = ["asleep", "restored", "again"]
    if release in WITHOUT_A_HARDWARE_RECORD:
        assert person.box("running")["state"] == "off"
        assert person.ssh("running", "cat file").ok() == "disk\n"
    else:
        person.cli("fork running forked").ok()
        with_their_processes += ["running", "forked"]
    for box in with_their_processes:
        assert has_its_marks(person, box), box
        person.cli("suspend", box).ok()
        assert has_its_marks(person, box), box
