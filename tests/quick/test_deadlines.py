"""A step of making a machine that hangs ends with an error that names it, and leaves nothing behind."""

import anyio
import pytest

from tests.support.archives import tar_of
from tests.support.fakes.driver import FakeDriver
from tests.support.fakes.shell import Shell
from tests.support.receipts import settled


@pytest.fixture(autouse=True)
def short_deadlines(monkeypatch):
    """Even on a virtual clock, the daemon's timers take a while to tick through half an hour."""
    monkeypatch.setattr("hopd.fleet.machines.deadlines._BULK_TIMEOUT", 240)


async def hang(*_):
    await anyio.sleep_forever()


def assert_nothing_is_left(daemon, person):
    assert person.json("ps") == [] and daemon.host.running == {}
    assert list(daemon.state.glob("boxes/*")) == list(daemon.state.glob("templates/draft.*")) == []


DRIVER_STEPS = {
    "start": "launching the box's machine",
    "save": "saving the box's disk and memory",
    "clone": "copying the box's disk and memory",
    "restore": "launching the box's machine",
}


@pytest.mark.parametrize(("call", "step"), DRIVER_STEPS.items())
def test_a_driver_that_hangs(daemon, alice, call, step):
    daemon.hangs_in = call
    failed = alice.cli("new box")
    assert failed.status == 75 and f"{step} did not finish within 4m" in failed.err
    assert_nothing_is_left(daemon, alice)
    daemon.hangs_in = None
    alice.cli("new box").ok()


@pytest.mark.parametrize(("call", "step"), DRIVER_STEPS.items())
def test_a_task_whose_machine_hangs_fails_and_the_queue_goes_on(daemon, alice, call, step):
    daemon.hangs_in = call
    alice.cli("delegate --name stuck true").ok()
    (stuck,) = settled(alice, "stuck")
    assert stuck["status"] == "failed" and step in stuck["message"]
    daemon.hangs_in = None
    alice.cli("delegate --name next true").ok()
    assert settled(alice, "next")[0]["status"] == "done"


@pytest.mark.parametrize(
    ("program", "error"),
    [
        ("true", "the new box's first command did not finish within 3m"),
        ("box_guest", "putting the files of home set in the box did not finish within 4m"),
        ("python3", "installing the box's packages did not finish within 4m"),
    ],
)
def test_a_command_in_the_new_box_that_hangs(daemon, alice, monkeypatch, program, error):
    alice.cli("home set", stdin=tar_of({".bashrc": "true"})).ok()
    monkeypatch.setattr(Shell, f"do_{program}", hang, raising=False)
    failed = alice.cli("new box --pip tiny")
    assert failed.status == 75 and error in failed.err
    assert_nothing_is_left(daemon, alice)


def test_a_fork_that_hangs_leaves_its_source_running(daemon, alice):
    alice.ssh("source", "echo kept > file").ok()
    daemon.hangs_in = "save"
    alice.cli("fork source copy").refused(75, "saving the box's disk and memory")
    assert alice.ssh("source", "cat file").ok() == "kept\n"
    assert alice.box("copy") is None and list(daemon.state.glob("snapshots/*")) == []


def test_a_wake_that_hangs_keeps_the_boxs_memory(daemon, alice):
    alice.ssh("sleeper", "echo kept > /dev/shm/file").ok()
    alice.cli("suspend sleeper").ok()
    daemon.hangs_in = "restore"
    alice.cli("resume sleeper").refused(75, "launching the box's machine")
    assert alice.box("sleeper")["state"] == "suspended"
    daemon.hangs_in = None
    assert alice.ssh("sleeper", "cat /dev/shm/file").ok() == "kept\n"


def test_a_machine_that_started_though_its_launch_hung_is_used(alice, monkeypatch):
    alice.ssh("sleeper", "echo kept > /dev/shm/file").ok()
    alice.cli("suspend sleeper").ok()
    restore = FakeDriver.restore

    async def restore_and_hang(driver, spec):
        await restore(driver, spec)
        await hang()

    monkeypatch.setattr(FakeDriver, "restore", restore_and_hang)
    assert alice.ssh("sleeper", "cat /dev/shm/file").ok() == "kept\n"
