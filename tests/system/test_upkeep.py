"""backup, restore, rotate-key, gc, doctor, and what monitors and systemd are given."""

import json
import sqlite3
import sys
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from hopd.store.inspection import all_sealed, format_of, reading
from hopd.store.layout import Layout
from hopd.store.sealing import Sealer
from tests.support import everything
from tests.support.daemon import IMAGE_DIR, daemon_at_work, run
from tests.support.drivers import BOTH_DRIVERS
from tests.support.waiting import eventually
from tests.support.web import fetch

# Runs hopd, and kills it just before its Nth step that makes a change last.
CUT_SHORT = """
import os, sys
from hopd.host.main import main
left = int(sys.argv.pop(1))
def count(event, _):
    global left
    if event in ("os.rename", "os.link", "sqlite3.connect") and (left := left - 1) < 0:
        os._exit(9)
sys.addaudithook(count)
main()
"""


@pytest.fixture(scope="module")
def full(api):
    with daemon_at_work(api.url, *everything.FLAGS) as daemon:
        person = daemon.start().person("owner", "--admin")
        token = everything.fill(daemon, person, api)
        backups = {name: daemon.folder / f"{name}.tar" for name in ("plain", "keyed")}
        deep = "cd /wrk; mkdir d; for _ in $(seq 25); do mkdir e; mv d e/$(printf %0200d 0); mv e d; done"
        person.ssh("kept", deep).ok()
        person.cli("delegate --name unfinished echo begun; box-guest ask Ever").ok()
        person.await_ask("Ever")
        daemon.hopd("backup", backups["plain"]).ok()
        daemon.hopd("backup", backups["keyed"], "--with-key").ok()
        yield SimpleNamespace(
            daemon=daemon, person=person, token=token, read=everything.read(daemon, person), **backups
        )


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
    return {path: path.read_bytes() for path in files if path.name != "daemon.lock"}


def test_a_live_daemons_backup_is_restored_on_a_clean_host(full, own_daemon):
    secrets = [(full.daemon.state / name).read_bytes() for name in ("sealing.key", "ssh_host_ed25519_key")]
    assert not any(secret in full.plain.read_bytes() for secret in (*secrets, b"sk-ant-made-up"))
    assert full.plain.stat().st_mode & 0o077 == 0
    daemon = own_daemon(*everything.FLAGS)
    daemon.hopd("restore", full.plain).refused(4, "--key")
    (cut := daemon.folder / "cut.tar").write_bytes(full.keyed.read_bytes()[:-12_000])
    assert "not a whole backup" in daemon.hopd("restore", cut).err
    assert "4,096 bytes" in daemon.hopd("restore", full.plain, "--key", full.daemon.state / "sealing.key").ok()
    daemon.hopd("restore", full.keyed).refused(4, "already in use")

    person = daemon.start().same_person(full.person)
    assert everything.read(daemon, person) == full.read and everything.opens_mcp(daemon, full.token)
    assert (daemon.state / "ssh_host_ed25519_key").read_bytes() == secrets[1]
    assert person.ssh("fresh", "echo $PLAIN >> /wrk/file; cat /wrk/file; readlink /wrk/link").ok() == (
        "shared\na plain välue\n/etc/passwd\n"
    )
    assert "did not have its disk" in person.await_box("kept", state="archived")["message"]
    assert person.box("unfinished")["status"] == "failed" and "begun" in person.cli("log unfinished").ok()
    assert person.json("asks") == []


def test_a_restore_does_not_make_up_for_the_times_since_the_backup(own_daemon):
    source = own_daemon(*everything.FLAGS).start()
    person = source.person("owner")
    person.cli("schedule set nightly --every 1d", stdin='[[task]]\nkey = "lint"\ntask = "true"').ok()
    person.cli("notify set http://127.0.0.1:1/topic --digest 07:00").ok()
    source.stop()
    week = 7 * 86400
    with closing(sqlite3.connect(Layout(source.state).database)) as database, database:
        ((was_next_at,),) = database.execute("SELECT next_at FROM schedules")
        database.execute("UPDATE schedules SET next_at = next_at - ?", [week])
        database.execute("UPDATE webhooks SET digest_at = digest_at - ?", [week])
    source.hopd("backup", source.folder / "old.tar", "--with-key").ok()

    target = own_daemon(*everything.FLAGS)
    before_the_restore = time.time()
    target.hopd("restore", source.folder / "old.tar").ok()
    with closing(sqlite3.connect(Layout(target.state).database)) as database:
        ((next_at, digest_at),) = database.execute("SELECT next_at, digest_at FROM schedules, webhooks")
    assert next_at == pytest.approx(was_next_at, abs=1) and digest_at > before_the_restore
    person = target.start().same_person(person)
    assert person.json("schedule ls")[0]["last_at"] is None and person.json("ps") == []


def test_a_backup_can_do_without_its_key(full, own_daemon):
    daemon = own_daemon(*everything.FLAGS)
    daemon.hopd("restore", full.plain, "--without-secrets").ok()
    person = daemon.start().same_person(full.person)
    assert person.json("secret ls") == [] and person.json("log task") == full.read["log task"]


@pytest.mark.parametrize("driver", BOTH_DRIVERS)
def test_disks_are_backed_up_on_request_and_memory_never(own_daemon, driver):
    source = own_daemon("--driver", driver).start()
    person, file = source.person("owner"), source.folder / "backup.tar"
    person.ssh("awake::small", "echo first > file; sudo rm /etc/issue; echo in-memory | rev > /dev/shm/file").ok()
    for command in ("snapshot save awake golden", "fork awake asleep", "suspend asleep"):
        person.cli(command).ok()
    person.ssh("awake", "echo second >> file").ok()
    source.hopd("backup", file, "--disks", "--with-key").ok()
    assert [box["state"] for box in person.json("ps")] == ["running", "suspended"]
    eventually(lambda: len(list(source.state.glob("snapshots/*"))) == 1, "the borrowed copy go")
    assert run("grep", "-c", "yromem-ni", file).out == "0\n"
    person.cli("rm --purge awake asleep").ok()

    target = own_daemon("--driver", driver)
    # Unpacking an image for containers takes long, so only the VMs' host starts with none.
    target.env["HOPD_IMAGE_DIR"] = str(target.folder / "images" if driver == "vm" else IMAGE_DIR)
    target.hopd("restore", file).ok()
    person = target.start().same_person(person)
    assert person.ssh("awake", "cat file /etc/issue /dev/shm/file").out == "first\nsecond\n"
    if driver == "container":
        person.cli("new later --snapshot golden").ok()
        assert person.ssh("asleep", "cat file").ok() == person.ssh("later", "cat file").ok() == "first\n"


def test_a_rotation_that_is_cut_short_anywhere_loses_nothing(full, own_daemon):
    full.daemon.hopd("rotate-key").refused(75, "stop it first")
    daemon = own_daemon(*everything.FLAGS)
    daemon.hopd("restore", full.keyed).ok()
    layout, old_key, cuts = Layout(daemon.state), (daemon.state / "sealing.key").read_bytes(), 0

    def opened():
        with reading(layout) as connection:
            sealer = Sealer(layout.sealing_key, create=False)
            return [sealer.open(it.content, it.place) for it in all_sealed(layout, connection)]

    before = opened()
    while run(sys.executable, "-c", CUT_SHORT, str(cuts), "rotate-key", env=daemon.env).status == 9:
        assert opened() == before
        cuts += 1
    assert old_key in [path.read_bytes() for path in daemon.state.glob("sealing.key.until-*")]
    assert cuts > 3 and len(before) > 15 and opened() == before
    assert everything.read(daemon.start(), daemon.same_person(full.person)) == full.read
    daemon.stop()
    layout.sealing_key.write_bytes(old_key)
    daemon.hopd("serve").refused(1, "does not open")
    assert daemon.hopd("rotate-key", "--lost").ok().count("dropped") == len(before)
    daemon.start()


def test_a_bad_key_or_a_newer_state_stops_the_start_and_changes_nothing(own_daemon):
    daemon = own_daemon()
    daemon.state.mkdir()
    run("tar", "-xf", Path(__file__).parents[1] / "fixtures/state-1.tar.xz", "-C", daemon.state).ok()
    key = daemon.state / "sealing.key"

    def refuses(phrase):
        before = contents(daemon.state)
        daemon.hopd("serve").refused(1, phrase)
        assert contents(daemon.state) == before

    for command in (("user", "ls"), ("gc", "--dry-run"), ("backup", daemon.folder / "before.tar")):
        daemon.hopd(*command).ok()
    assert format_of(Layout(daemon.state)) == 1
    key.write_bytes(bytes(32))
    refuses("does not open")
    key.write_bytes(b"short")
    refuses("key is damaged")
    key.unlink()
    refuses("key is missing")
    with closing(sqlite3.connect(daemon.state / "hopd.db")) as database:
        database.execute("PRAGMA user_version = 99")
    refuses("newer release")
    (daemon.state / "hopd.db").write_bytes(b"")
    refuses("missing or empty")
    for command in (("user", "ls"), ("gc",)):
        daemon.hopd(*command).refused(1, "missing or empty")


def test_gc_takes_only_what_nothing_needs(full, own_daemon):
    daemon = own_daemon(*everything.FLAGS)
    daemon.hopd("gc").refused(3, "no state")
    daemon.hopd("restore", full.keyed).ok()
    person, images = daemon.start().same_person(full.person), daemon.folder / "images"
    person.cli("new alive").ok()
    used = (IMAGE_DIR / "base/current").readlink()
    litter = [daemon.state / "boxes/_0123456789ab", daemon.state / "drives/99.default", images / "base/old"]
    for folder in (*litter, images / "base/new", images / "base" / used):
        folder.mkdir(parents=True)
        (folder / "root.ext4").write_text("x")
    (images / "base/current").symlink_to("new")
    gc = ("gc", "--images", "--image-dir", images)
    assert daemon.hopd(*gc, "--archived", "0.001", "--dry-run").ok().count("would remove") == 3 + 10
    assert all(folder.exists() for folder in litter)
    assert daemon.hopd(*gc).ok().count("removing") == 3 and not any(folder.exists() for folder in litter)
    assert everything.read(daemon, person) == full.read
    daemon.hopd("gc", "--archived", "0.001").ok()
    eventually(lambda: [box["name"] for box in person.json("ps")] == ["alive"], "the archived boxes go")
    assert "branch" in [box["name"] for box in person.json("trash ls")]


def test_the_doctor_names_the_isolation_and_each_fix(full, own_daemon):
    found = {it["check"]: it for it in json.loads(full.daemon.hopd("doctor", "--json", "--accel", "tcg").ok())}
    assert "QEMU microvm, emulated" in found["isolation"]["found"] and found["daemon"]["found"] == "running"
    other = own_daemon()
    ill = other.hopd("doctor", "--image-dir", other.folder, "--ssh-listen", f"127.0.0.1:{full.daemon.port}")
    assert ill.status == 1 and not other.state.exists()
    assert all(fix in ill.out for fix in ("hopd catalog build", "hopd user add", "another address with --ssh-listen"))


def test_monitors_get_health_figures_and_json_logs(own_daemon):
    daemon = own_daemon("--driver", "container", "--log-format", "json").start()
    admin = daemon.person("admin", "--admin")
    admin.cli("new private-name").ok()
    assert fetch(f"{daemon.url}/healthz").json() == {"status": "ok"}
    fleet, box = (
        {"Authorization": f"Bearer {admin.json(it)['token']}"} for it in ("token new it", "attach private-name")
    )
    assert fetch(f"{daemon.url}/metrics", headers=box).status_code == 401
    text = fetch(f"{daemon.url}/metrics", headers=fleet).text
    assert (
        'hopd_boxes{state="running"} 1.0' in text and "process_resident_memory_bytes" in text and "private" not in text
    )
    daemon.stop()
    assert {"ready", "making a box", "stopped"} <= {json.loads(line)["event"] for line in daemon.log.splitlines()}


def test_systemd_accepts_the_unit_and_finds_it_hardened(own_daemon, tmp_path):
    (unit := tmp_path / "hopd.service").write_text(own_daemon().hopd("systemd-unit").ok())
    assert "hopd.service" not in run("systemd-analyze", "verify", "--man=no", unit).err
    run("systemd-analyze", "security", "--offline=yes", "--threshold=40", unit).ok()
