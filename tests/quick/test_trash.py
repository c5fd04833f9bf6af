"""What `rm` keeps, for how long, and what a restored box is like."""

import pytest

from tests.support.receipts import delegated, settled

DAY = 86400


def trashed(person):
    return [box["name"] for box in person.json("trash ls")]


def test_rm_frees_the_name_and_a_restore_brings_back_the_disk(alice, daemon):
    alice.ssh("box", "echo precious > file").ok()
    first = alice.box("box")["id"]
    removal = alice.cli("rm box")
    assert removal.ok() == "removed box\n" and "7 days" in removal.err and "trash restore box" in removal.err
    assert alice.json("ps") == [] and not daemon.host.running
    alice.cli("show box").refused(3, "in the trash")
    alice.ssh(first, "true").refused(125, "no box")
    assert alice.ssh("box", "cat file").status == 1
    alice.cli("trash restore box").refused(4, "already a box box", "--as NAME")
    assert alice.json("trash restore box --as old")["id"] == first
    assert alice.ssh("old", "cat file; hostname").ok() == "precious\nold\n" and trashed(alice) == []


def test_a_name_means_the_box_that_was_removed_last(alice):
    for word in ("older", "newer"):
        alice.ssh("box", f"echo {word} > file").ok()
        alice.cli("rm box").ok()
    alice.cli("trash restore box").ok()
    alice.cli("trash restore", alice.json("trash ls")[0]["id"], "--as other").ok()
    assert [alice.ssh(name, "cat file").ok() for name in ("box", "other")] == ["newer\n", "older\n"]


def test_a_restored_task_has_its_record_its_saves_and_its_branch(me):
    before = delegated(me, "--agent --name job touch repository; model; say finished")
    me.cli("rm job").ok()
    me.cli("trash restore job --as again").ok()
    assert me.json("show again") == before | {"name": "again"} and "repository" in me.cli("diff again").ok()
    me.cli("continue again touch second").ok()
    assert settled(me, "again")[0]["run"]["branch"] == "hopd/job"


@pytest.mark.parametrize("is_asleep", [False, True])
def test_a_task_that_is_removed_in_mid_run_is_saved_once_it_is_restored(me, daemon, is_asleep):
    me.cli("delegate --agent --name job --check true -- echo half > work; box-guest ask Wait; touch late").ok()
    me.await_ask("Wait")
    if is_asleep:
        me.cli("suspend job").ok()
    me.cli("rm job").ok()
    assert me.json("asks") == [] and me.json("digest")["working"] == []
    me.cli("trash restore job").ok()
    (box,) = settled(me, "job")
    assert box["status"] != "done" and "+half" in me.cli("diff job").ok() and "true" not in daemon.host.tasks_run
    me.cli("resume job").ok()
    assert not me.guest("job").jobs


@pytest.mark.daemon(memory_gb=2)
def test_a_queued_task_does_not_run_in_the_trash_and_can_be_retried_afterwards(alice, daemon):
    alice.cli("new hog --always-on").ok()
    alice.cli("delegate --name job touch made").ok()
    alice.cli("rm job hog").ok()
    daemon.sleep(30)
    assert alice.json("trash restore job")["status"] == "cancelled" and daemon.host.tasks_run == []
    alice.cli("retry job").ok()
    assert settled(alice, "job")[0]["status"] == "done"


def test_a_box_in_the_trash_shows_nothing_and_lends_nothing(me, daemon):
    me.cli("new box --image claude --always-on").ok()
    me.run_in("box", op="surface", name="page", kind="html", content="aGk=")
    me.cli("session start box sleep 600").ok()
    me.cli("attach box").ok()
    me.cli("rm box").ok()
    daemon.stop()
    daemon.start().sleep(60)
    assert [me.json(it) for it in ("surfaces", "session ls", "token ls")] == [[]] * 3 and not daemon.host.running
    me.cli("trash restore box").ok()
    assert len(me.json("surfaces")) == 1 and me.json("session ls")[0]["state"] == "stopped"


def test_a_removed_task_gives_up_its_key(alice):
    file = '[[task]]\nkey = "job"\ntask = "true"'
    for _ in range(2):
        assert "queued" in alice.cli("apply", stdin=file).ok()
        alice.cli("rm job").ok()


@pytest.mark.daemon(trash_for="2d")
def test_a_box_is_deleted_when_its_time_is_over_and_no_sooner(alice, daemon):
    box = delegated(alice, "--keep --name job touch made")
    alice.cli("rm job").ok()
    daemon.free_disk = 0
    daemon.loop.skipped += 2 * DAY - 120
    daemon.sleep(60)
    assert trashed(alice) == ["job"]
    daemon.sleep(120)
    assert trashed(alice) == [] and not list(daemon.state.rglob(box["id"]))


def test_purge_and_empty_delete_at_once(alice, daemon):
    for name in "abc":
        alice.cli("new", name).ok()
    assert alice.cli("rm --purge a").err == ""
    alice.cli("rm b c").ok()
    alice.cli("trash empty nosuch b").refused(3, "no box 'nosuch'")
    assert alice.json("trash empty b") == {"purged": ["b"]} and alice.json("trash empty") == {"purged": ["c"]}
    assert not list(daemon.state.glob("boxes/*"))


def test_a_restore_does_not_meet_a_deadline_that_has_passed(alice, daemon):
    alice.cli("new box --delete-after 60").ok()
    daemon.sleep(90)
    alice.cli("trash restore box").ok()
    daemon.sleep(90)
    assert alice.box("box")


def test_a_lack_of_disk_says_what_the_trash_holds(daemon):
    admin = daemon.person("admin", "--admin")
    admin.ssh("box", f"echo {'x' * 2000} > file").ok()
    admin.cli("rm box").ok()
    assert admin.json("whoami")["use"]["trash"] > 2000
    daemon.free_disk = 0
    admin.cli("new other").refused(75, "your trash holds 1 box of 2", "trash empty")
    daemon.free_disk = 100 << 30
    admin.cli("user quota admin --disk 1K").ok()
    admin.cli("new other").refused(4, "your trash holds 1 box of 2", "trash empty")
    admin.cli("trash empty").ok()
    admin.cli("new other").ok()


def test_the_trash_is_outside_the_quota_of_boxes_and_a_restore_is_not(daemon):
    admin = daemon.person("admin", "--admin")
    admin.cli("user quota admin --boxes 1").ok()
    for command in ("new one", "rm one", "new two"):
        admin.cli(command).ok()
    admin.cli("trash restore one").refused(4, "quota of boxes")


def test_only_the_owners_own_credential_deletes_for_good(alice):
    alice.cli("new lead --spawn 2 --label team=a").ok()
    alice.cli("new private").ok()
    alice.cli("rm private").ok()
    for other in (alice.as_parent("lead"), alice.as_token("--label team=a")):
        other.cli("new child").ok()
        other.cli("rm --purge child").refused(4, "delete boxes for good")
        other.cli("rm child").ok()
        other.cli("trash empty").refused(4, "delete boxes for good")
        other.cli("trash restore private").refused(3, "no box")
        assert trashed(other) == ["child"]
        other.cli("trash restore child").ok()
        alice.cli("rm --purge child").ok()


def test_a_kill_at_any_step_of_rm_and_restore_loses_nothing(alice, daemon):
    alice.ssh("box", "echo kept > file").ok()
    for nth in range(1, 1000, 3):
        daemon.kill_at = daemon.effects + nth
        is_acknowledged = alice.cli("rm box").status == alice.cli("trash restore box").status == 0
        daemon.kill_at = None
        if daemon.is_dead:
            daemon.start().sleep(1)
        if trashed(alice):
            assert not daemon.host.running
            alice.cli("trash restore box").ok()
        assert alice.ssh("box", "cat file").ok() == "kept\n"
        if is_acknowledged:
            break
    assert 3 < nth < 990
