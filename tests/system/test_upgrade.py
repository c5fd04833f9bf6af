"""VMs and tasks that a release left behind, under today's code. The release is taken from git's history."""

import signal

import pytest

from tests.support import stand_in, wheels
from tests.support.daemon import HOPD
from tests.support.laptop import Laptop
from tests.support.receipts import delegated, settled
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


def test_the_tasks_of_release_d02121c_are_fetched_followed_up_and_pushed(own_daemon, tmp_path):
    daemon = own_daemon("--driver", "container", command=wheels.install_release(tmp_path, "d02121c")).start()
    me = daemon.stranger("alice")
    daemon.hopd("user", "add", "alice", "--key", f"{me.key}.pub").ok()
    stand_in.install_everywhere(me, stand_in.OBEY)
    project = "git init -qb main app; cd app; git commit -qm Start --allow-empty; git clone -q --bare . /wrk/origin"
    me.ssh("source:claude", f"{project}; git remote add origin file:///wrk/origin").ok()
    for name, options in (("archived", "--push"), ("kept", "--keep")):
        delegated(me, "--agent --fork source --name", name, options, "--check true -- touch first")
        me.cli("continue", name, "touch second").ok()
        settled(me, name)
    me.cli("delegate --agent --fork source --name running -", stdin="touch first second; box-guest ask Wait").ok()
    ask = me.await_ask("Wait")
    daemon.stop(signal.SIGKILL)

    daemon.command = HOPD
    daemon.start()
    me.cli("answer", ask["id"], "go on").ok()
    laptop = Laptop(tmp_path, me)
    for name, attempts in (("archived", 2), ("kept", 2), ("running", 1)):
        assert settled(me, name)[0]["status"] == "done"
        for command in (f"continue {name} touch third", f"push {name}"):
            me.cli(command).ok()
            assert settled(me, name)[0]["status"] == "done"
        files = f"git init -q; git fetch -q {name}@hopd:app refs/attempts/{{}}; git ls-tree --name-only FETCH_HEAD"
        assert laptop.shell(files.format(attempts)).ok().split() == ["first", "second"]
        assert laptop.shell(files.format(attempts + 1)).ok().split() == ["first", "second", "third"]
        assert me.ssh("source", f"git -C /wrk/origin ls-tree --name-only hopd/{name}").ok() == "first\nsecond\nthird\n"
