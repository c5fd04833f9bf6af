"""Quotas, and what becomes of a removed user's work."""

import pytest

from tests.support.receipts import settled


@pytest.fixture
def admin(daemon):
    return daemon.person("admin", "--admin")


def test_quotas_of_boxes_and_memory_hold_back_only_their_user(admin, newcomer, alice):
    admin.cli("user quota", newcomer.name, "--memory 2").refused(2, "not a size")
    assert admin.json("user quota", newcomer.name, "--boxes 2 --memory 1.5G")["limits"]["memory"] == 3 << 29
    newcomer.cli("new one").refused(4, "smaller size")
    newcomer.cli("new one --size small").ok()
    assert newcomer.cli("new two --size small").status == 75 and newcomer.box("two") is None
    newcomer.cli("delegate --size small --copies 2 true").refused(4, "quota of boxes is 2")
    newcomer.cli("delegate --size small --name waits true").ok()
    newcomer.eventually(lambda: "your quota" in newcomer.box("waits")["message"], "why it is queued")
    alice.cli("wait", alice.cli("delegate true").ok()).ok()
    assert newcomer.box("waits")["state"] == "queued" and "2 of 2" in newcomer.cli("whoami").ok()
    newcomer.ssh("three::small", "true").refused(125, "quota of boxes is 2")
    newcomer.cli("suspend one").ok()
    newcomer.cli("wait waits").ok()
    admin.cli("user quota", newcomer.name, "--memory none").ok()
    for racer in [newcomer.start(f"racer{number}", "true") for number in range(4)]:
        racer.result()
    assert newcomer.json("whoami")["use"]["live_boxes"] == 2


@pytest.mark.daemon(warm=1)
def test_the_warm_pool_is_no_way_round_a_quota(admin, daemon):
    admin.cli("user quota admin --memory 3G").ok()
    admin.cli("new one").ok()
    daemon.sleep(5)
    assert len(daemon.host.running) == 2
    assert "quota of 3G" in admin.cli("new two").err and admin.box("two") is None


@pytest.mark.parametrize(
    "command", ["new two", "fork one two", "new two --snapshot saved", "delegate true", "delegate --fork one true"]
)
def test_every_way_to_make_a_box_counts_against_the_quota(admin, daemon, command):
    admin.cli("new one").ok()
    admin.cli("snapshot save one saved").ok()
    admin.cli("user quota admin --boxes 1").ok()
    assert "quota of boxes is 1" in admin.cli(command).err
    assert len(admin.json("ps")) == len(list(daemon.state.glob("snapshots/*"))) == 1


def test_archived_boxes_do_not_count(admin):
    admin.cli("user quota admin --boxes 1").ok()
    for _ in range(2):
        settled(admin, admin.cli("delegate true").ok())
    assert (admin.json("whoami")["use"]["boxes"], admin.json("whoami")["use"]["live_boxes"]) == (2, 0)


def test_tasks_run_one_at_a_time_within_a_memory_quota(admin, daemon):
    admin.cli("user quota admin --memory 2G").ok()
    names = admin.cli("delegate --copies 3 sleep 5").ok().split()
    most = []
    daemon.on_effect = lambda _: most.append(len(daemon.host.running))
    assert [box["status"] for box in settled(admin, *names)] == ["done"] * 3 and max(most) == 1


def test_lowering_a_quota_takes_nothing_away_but_holds_a_wake_back(admin):
    for name in ("one", "two"):
        admin.cli("new", name).ok()
    admin.cli("user quota admin --boxes 1 --memory 2G").ok()
    admin.ssh("two", "true").ok()
    admin.cli("suspend two").ok()
    admin.cli("resume two").refused(75, "your quota of 2G")


@pytest.mark.parametrize("command", ["new two", "snapshot save one saved", "fork one two", "delegate true"])
def test_past_the_disk_quota_nothing_new_is_made(admin, command):
    admin.ssh("one", "echo", "x" * 2000, "> big").ok()
    admin.cli("user quota admin --disk 1K").ok()
    admin.cli(command).refused(4, "quota of 1K of disk")
    admin.ssh("one", "rm big").ok()
    admin.cli(command).ok()


def test_removing_a_user_stops_every_kind_of_work_and_a_purge_leaves_nothing(admin, me, daemon):
    me.ssh("own:claude", "box-guest agent sleep 600 &").ok()
    me.ssh("chat:claude", "true").ok()
    me.cli("snapshot save chat saved").ok()
    me.cli("session send", me.cli("session start chat sleep 600").ok(), "say never").ok()
    me.cli("delegate --name task echo half > work; box-guest ask Anyone").ok()
    me.await_ask("Anyone")
    admin.cli("user rm alice").ok()
    daemon.eventually(lambda: not daemon.host.running, "their boxes end")
    assert me.cli("ps").status == 255

    admin.cli("user add alice", stdin=me.public_key).ok()
    assert [box["status"] for box in me.json("ps")] == ["cancelled"] * 3 and me.json("asks") == []
    assert "+half" in me.cli("diff task").ok() and "say never" not in daemon.host.tasks_run
    admin.cli("user rm alice --purge").ok()
    assert [path for it in ("boxes", "runs", "snapshots") for path in daemon.state.glob(f"{it}/*")] == []


def test_a_purge_takes_a_removed_namesake_and_not_the_present_user(admin, newcomer, daemon):
    admin.cli("user rm", newcomer.name).ok()
    successor = daemon.person(newcomer.name)
    assert "untouched" in admin.cli("user rm", newcomer.name, "--purge").ok()
    assert successor.json("whoami")["name"] == newcomer.name and admin.json("user ls --removed") == []
