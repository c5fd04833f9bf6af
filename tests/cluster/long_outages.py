"""Nodes, tasks, daemons and Nomad itself, going away at bad moments."""

import json
import signal

import pytest

from tests.cluster.counting import finish_counting, lines, start_counting
from tests.support.daemon import finished
from tests.support.waiting import eventually

MARK = "exec -a marked sleep 3600"
LINGER = f"nohup bash -c '{MARK}' >/dev/null 2>&1 &"


def worked_in(me, cluster, name):
    me.ssh(f"{name}::small", f"echo work > file; sync; {LINGER}").ok()
    return cluster.nodes[me.box(name)["node"]]


def test_a_killed_node_is_lost_and_its_boxes_wait_for_it(me, cluster):
    node = cluster.nodes[start_counting(me, "busy")["node"]]
    me.ssh("busy", "echo work > file").ok()
    me.cli("fork busy asleep doomed").ok()
    me.cli("suspend asleep").ok()
    acknowledged = lines(me, "busy")
    node.kill()
    try:
        for name in ("busy", "asleep", "doomed"):
            assert f"its node {node.name} is lost" in me.await_box(name, node_lost=True)["message"]
        assert "is lost" in me.ssh("asleep", "true").err
        assert "is lost" in me.cli("move asleep", cluster.other(node.name).name).err
        me.cli("rm doomed").ok()
        me.cli("trash empty").ok()
        assert me.json("new doomed --size small")["node"] != node.name
        assert len(cluster.other(node.name).files()) == 1 and len(node.files()) >= 3
    finally:
        node.start()
    eventually(lambda: len(node.files()) == 2, "the removal complete")
    (box,) = json.loads(me.cli("wait busy --json").out)
    assert (box["status"], box["node"], box["node_lost"]) == ("failed", node.name, False)
    assert "cut short" in box["message"] and lines(me, "busy")[: len(acknowledged)] == acknowledged
    assert [me.ssh(name, "cat file").ok() for name in ("busy", "asleep")] == ["work\n"] * 2


def test_rm_during_a_partition_ends_the_box_when_the_node_is_back_under_another_daemon(me, cluster, daemon):
    node = worked_in(me, cluster, "cut")
    with node.cut_off():
        me.cli("rm --purge cut").ok()
        eventually(lambda: cluster.await_node(node.name)["Status"] != "ready", "Nomad miss the node")
        daemon.stop(signal.SIGKILL)
        daemon.start()
        assert me.json("ps") == [] and node.files() and node.processes("marked")
    cluster.await_nothing_left()
    assert not node.processes("marked")


def test_a_killed_daemon_leaves_a_run_to_the_next_and_a_stopped_one_suspends(me, cluster, daemon):
    start_counting(me, "steady")
    jobs = cluster.jobs("box")
    daemon.stop(signal.SIGKILL)
    daemon.start()
    assert cluster.jobs("box") == jobs
    finish_counting(me, "steady")

    node = worked_in(me, cluster, "plain")
    assert daemon.stop() == 0
    eventually(lambda: not cluster.jobs("box"), "every box's job be stopped")
    daemon.start()
    assert me.box("plain")["state"] == "suspended" and not node.processes("marked")
    assert me.ssh("plain", "cat file").ok() == "work\n"


def test_a_box_whose_task_is_killed_is_ended_and_keeps_its_disk(me, cluster):
    node = worked_in(me, cluster, "orphan")
    eventually(lambda: not cluster.jobs("chore"), "the chores be over")
    (task,) = node.processes("hopd-node")
    task.kill()
    assert "its task on the node" in me.await_box("orphan", state="off")["message"]
    eventually(lambda: not node.processes("marked"), "the container be ended")
    assert me.ssh("orphan", "cat file").ok() == "work\n"


def test_a_drain_needs_no_daemon(me, cluster, daemon):
    node = worked_in(me, cluster, "left")
    daemon.stop(signal.SIGKILL)
    with cluster.drained(node.name):
        assert not node.processes("marked")
        daemon.start()
        assert me.box("left")["node"] == node.name and not cluster.other(node.name).files()
    assert eventually(lambda: me.ssh("left", "cat file").out, "the box start") == "work\n"


def test_a_box_whose_files_are_gone_is_not_replaced_by_an_empty_one(me, cluster):
    node = worked_in(me, cluster, "robbed")
    me.cli("suspend robbed").ok()
    (folder,) = node.files()
    aside = folder.rename(node.folder / "aside")
    entered = me.ssh("robbed", "true")
    assert entered.status == 125 and "are gone" in entered.err and not node.files()
    aside.rename(folder)
    assert me.ssh("robbed", "cat file").ok() == "work\n"


@pytest.mark.parametrize("mishap", ["daemon", "target"])
def test_a_move_that_is_cut_short_leaves_the_box_whole_where_it_was(me, cluster, daemon, mishap):
    digest = me.ssh("heavy::small", "head -c 300M /dev/urandom | tee file | sha256sum").ok()
    home = me.box("heavy")["node"]
    away = cluster.other(home)
    with me.start("cli", "move heavy", away.name) as moving:
        eventually(lambda: list(away.store.glob("files/*/disk")), "the copy begin")
        for process in away.processes("--extract"):
            process.suspend()
        if mishap == "daemon":
            daemon.stop(signal.SIGKILL)
            daemon.start()
            for process in away.processes("--extract"):
                process.kill()
        else:
            away.kill()
            away.start()
        assert finished(moving).status != 0
    assert me.await_box("heavy", state="running")["node"] == home
    assert me.ssh("heavy", "sha256sum < file").ok() == digest
    eventually(lambda: not away.files(), "the partial copy go")

    eventually(lambda: me.cli("move heavy", away.name).status == 0, "the node be back")
    assert (me.box("heavy")["node"], me.box("heavy")["state"]) == (away.name, "running")
    assert me.ssh("heavy", "sha256sum < file").ok() == digest and not cluster.nodes[home].files()


def test_boxes_go_on_without_nomads_server_and_work_queues_for_it(me, cluster):
    start_counting(me, "steady")
    cluster.server.kill()
    try:
        refused = me.cli("new more --size small")
        assert refused.status == 75 and "Nomad does not answer" in refused.err
        me.cli("delegate --name later --size small echo ran").ok()
        eventually(lambda: "Nomad does not answer" in me.box("later")["message"], "the queue give its reason")
        finish_counting(me, "steady")
    finally:
        cluster.server.start()
        cluster.await_leader()
    assert me.json("wait later")[0]["result"] == "ran"
