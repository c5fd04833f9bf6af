"""Suspending and waking VMs."""

import time

import pytest

from tests.support.daemon import finished
from tests.support.stand_in import COUNT_UNTIL_ENOUGH, SUCCESS, finish_counting, install, start_run
from tests.support.waiting import eventually
from tests.support.writers import Writer

BOX = "sleeper:claude:small"
DRIVER = "vm"


@pytest.fixture(scope="module")
def me(alice):
    alice.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
    alice.ssh(BOX, "true").ok()
    return alice


def folder_of(daemon, person, box):
    return daemon.state / "boxes" / person.box(box)["id"]


def test_many_suspends_of_a_box_that_is_printing_and_writing_lose_nothing(me, daemon):
    install(me, f"{COUNT_UNTIL_ENOUGH}\n{SUCCESS}", BOX)
    start_run(me, "sleeper")
    writer = Writer(daemon, me, "sleeper", "cycles")
    for cycle in range(8):
        writer.await_progress()
        assert me.json("suspend sleeper")["state"] == "suspended"
        eventually(lambda: not daemon.machine_processes(), "no process be left")
        assert (me.box("sleeper")["state"], me.box("sleeper")["status"]) == ("suspended", "working")
        woken = me.cli("resume sleeper") if cycle % 2 else me.ssh("sleeper", "true")
        assert (woken.status, woken.err) == (0, "")
    writer.check()
    finish_counting(me, "sleeper")


def test_a_suspend_tells_its_clients_and_the_clock_is_right_afterwards(me):
    with me.start("sleeper", "sudo date -s '1 hour ago'; sleep 600") as client:
        client.stdout.readline()
        me.cli("suspend sleeper").ok()
        finished(client).refused(125, "sleeper was suspended")
    before = time.time()
    assert before - 1 <= float(me.ssh("sleeper", "date +%s.%N").ok()) <= time.time() + 1


def test_a_run_can_be_stopped_in_its_sleep(me):
    install(me, "sleep 7020", BOX)
    start_run(me, "sleeper")
    me.cli("suspend sleeper").ok()
    assert "cancelled" in me.cli("stop sleeper").ok()
    assert me.ssh("sleeper", "pgrep -fx 'sleep 7020'").status == 1


def test_memory_and_disk_that_the_guest_frees_return_to_the_host(me, daemon):
    def used(name):
        ram = daemon.ram_of(me.box("sleeper")["id"])
        return (ram if name == "ram" else folder_of(daemon, me, "sleeper") / name).stat().st_blocks * 512 >> 20

    me.ssh("sleeper", "tr '\\0' x < /dev/zero | head -c 200M > big; sync").ok()
    eventually(lambda: used("memory") >= used("ram") > 200, "room be held for a suspend")
    disk, memory = used("disk.qcow2"), used("ram")
    me.ssh("sleeper", "rm big; sync").ok()
    eventually(lambda: used("disk.qcow2") < disk - 150 and used("ram") <= used("memory") < memory - 100, "all shrink")


@pytest.mark.extended
@pytest.mark.parametrize("damage", [lambda state: b"another CPU" + state, lambda state: state[: len(state) // 2]])
def test_a_box_whose_memory_will_not_load_boots_from_its_disk_and_says_so(me, daemon, damage):
    install(me, "date +%N > unsynced; echo written; sleep 600", BOX)
    start_run(me, "sleeper")
    eventually(lambda: me.json("log sleeper")["events"], "the file be written")
    written = me.ssh("sleeper", "cat unsynced").ok()
    me.cli("suspend sleeper").ok()
    devices = folder_of(daemon, me, "sleeper") / "devices"
    devices.write_bytes(damage(devices.read_bytes()))

    woken = me.ssh("sleeper", "cat unsynced")
    assert woken.ok() == written and "boots from its disk" in woken.err
    assert "cut short" in me.await_box("sleeper", status="failed")["message"]


def test_a_box_that_slept_through_an_upgrade_gets_the_new_command_line(me):
    old = "cd /run/box-guest; echo 'raise SystemExit(9)' | sudo tee release box_guest/commands/info.py"
    assert me.ssh("sleeper", f"{old}; box-guest info").status == 9
    me.cli("suspend sleeper").ok()
    assert "sleeper" in me.ssh("sleeper", "box-guest info").ok()


def test_sigterm_suspends_all_and_the_next_start_wakes_those_that_were_working(me, daemon):
    install(me, f"{COUNT_UNTIL_ENOUGH}\n{SUCCESS}", BOX)
    start_run(me, "sleeper")
    # A new VM is busy with its own start for a moment, which would rightly count as work.
    ticks = "$(awk '/^cpu / {print $2 + $4}' /proc/stat)"
    until_quiet = f"until before={ticks}; sleep 2; [ $(({ticks} - before)) -lt 20 ]; do :; done"
    me.ssh("resting:claude:small", f"echo kept > /dev/shm/file; {until_quiet}").ok()
    assert daemon.stop() == 0
    eventually(lambda: not daemon.machine_processes(), "no process be left")

    daemon.start()
    me.await_box("sleeper", state="running")
    assert me.box("resting")["state"] == "suspended"
    finish_counting(me, "sleeper")
    assert me.ssh("resting", "cat /dev/shm/file").ok() == "kept\n"
