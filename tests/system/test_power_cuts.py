"""What was acknowledged is there after a power cut. The state is on a loop device, whose file is copied meanwhile."""

import os
import random
import shutil
import signal
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import pytest

from tests.support.daemon import daemon_at_work
from tests.support.disks import DiskWithAPlug
from tests.support.drivers import BOTH_DRIVERS
from tests.support.laptop import Laptop
from tests.support.receipts import delegated

CONTENT = random.Random(1).randbytes(100_000)


@pytest.fixture(scope="module", params=BOTH_DRIVERS)
def driver(request):
    return request.param


@pytest.fixture(scope="module")
def disk(driver):
    scratch = Path(tempfile.mkdtemp(prefix="hopd-disk-"))
    scratch.chmod(0o755)
    with closing(DiskWithAPlug(scratch)) as it:
        yield it
    shutil.rmtree(scratch)


@pytest.fixture(scope="module")
def daemon(api, driver, templates, disk):
    with daemon_at_work(api.url, "--driver", driver, templates=templates) as it:
        it.state = disk.folder / "state"
        it.env["HOPD_STATE_DIR"] = str(it.state)
        yield it.start()


@pytest.fixture
def cut_the_power(daemon, disk):
    def cut():
        disk.note_what_is_written()
        daemon.stop(signal.SIGKILL)
        for pid in daemon.machine_processes():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        disk.lose_the_rest()
        daemon.start()

    return cut


@pytest.fixture
def me(newcomer):
    newcomer.cli("new box").ok()
    yield newcomer
    newcomer.cli("rm --purge", *(box["name"] for box in newcomer.json("ps")))


@pytest.fixture
def laptop(tmp_path, me):
    it = Laptop(tmp_path, me)
    (it.folder / "file").write_bytes(CONTENT)
    return it


def test_a_cut_loses_what_nobody_wrote_out(tmp_path):
    """Otherwise the other tests here would prove nothing. Another test's `sync` may save the file now and then."""
    with closing(DiskWithAPlug(tmp_path)) as disk:
        for number in range(10):
            (file := disk.folder / f"file{number}").write_bytes(CONTENT)
            disk.note_what_is_written()
            disk.lose_the_rest()
            if not file.exists():
                break
        assert not file.exists()


def test_a_push(me, laptop, cut_the_power):
    laptop.shell("git init -q; git add .; git commit -qm Start; git push -q box@hopd:app main").ok()
    cut_the_power()
    assert me.ssh("box", "cd app; git fsck --strict && git diff --quiet && cat file").stdout == CONTENT


@pytest.mark.parametrize(
    ("upload", "place"), [("scp -q -F {config} file box@hopd:", "file"), ("rsync file box@hopd:/wrk/", "/wrk/file")]
)
def test_an_upload(me, laptop, cut_the_power, upload, place):
    laptop.shell(f'export RSYNC_RSH="$GIT_SSH_COMMAND"; {upload.format(config=me.config)}').ok()
    cut_the_power()
    assert me.ssh("box", "cat", place).stdout == CONTENT


def test_a_fork(me, cut_the_power):
    me.ssh("box", "seq 20000 > file").ok()
    me.cli("fork box copy").ok()
    cut_the_power()
    assert me.ssh("copy", "seq 20000 | cmp - file").ok() == ""


def test_a_snapshot(me, cut_the_power):
    me.ssh("box", "seq 20000 > file").ok()
    me.cli("snapshot save box golden").ok()
    cut_the_power()
    me.cli("new copy --snapshot golden").ok()
    assert me.ssh("copy", "seq 20000 | cmp - file").ok() == ""


def test_a_save_and_a_disk_that_was_kept_for_its_work(me, laptop, cut_the_power):
    work = "git init -q app; cd app; echo work | tee file > ~/report; git add .; git commit -qm Work"
    assert delegated(me, "--name saved -", stdin=work)["state"] == "archived"
    assert delegated(me, "--name kept -", stdin=f"{work}; echo aside > file; git stash")["state"] == "suspended"
    cut_the_power()
    assert laptop.shell("git clone -q saved@hopd:app got; cat got/file").ok() == "work\n"
    assert me.cli("output saved report").ok() == "work\n"
    assert me.ssh("kept", "git -C app show stash:file").ok() == "aside\n"
