"""Boxes on a real Nomad cluster, in short."""

import json

import pytest

from tests.cluster.counting import finish_counting, lines, start_counting
from tests.support.archives import tar_of
from tests.support.waiting import eventually
from tests.system.test_drivers import (  # noqa: F401  The conformance suite.
    test_a_box_has_root_but_no_network_card_and_no_more_memory_than_its_size,
    test_a_machine_outlives_its_daemon_and_its_disk_outlives_it,
    test_a_saved_copy_stands_alone_and_keeps_what_the_driver_declares,
)

pytestmark = [pytest.mark.anyio, pytest.mark.extended]

ODD_FILES = """
sudo rm -r /etc/issue /etc/apt; sudo mkdir /etc/apt
echo work > file; ln file twin; truncate -s 5G hole
sudo install -o 12 -g 34 -m 4750 /dev/null /srv/own
python3 -c "import os; os.setxattr('file', 'user.mark', b'kept')"
"""
LOOK_AT_THEM = """
cat file; stat -c %h file; stat -c '%s %b' hole; stat -c '%u %g %a' /srv/own; ls -A /etc/apt /etc/issue
python3 -c "import os; print(os.getxattr('file', 'user.mark'))"
"""


def test_a_fan_out_fills_both_nodes_and_the_rest_queues_with_nomads_reason(me, cluster):
    me.set_secret("WORD", "hunter2")
    task = "echo $WORD | rev; until [ -e /wrk/go ]; do sleep 0.5; done"
    names = me.cli("delegate --name fan --size small --copies 7", task).ok().split()
    eventually(lambda: "Nomad says: memory exhausted on 2 nodes" in me.box("fan-7")["message"], "Nomad's reason")
    nodes = [me.await_box(name, state="running")["node"] for name in names[:6]]
    assert sorted(nodes) == ["north"] * 3 + ["south"] * 3 and me.box("fan-7")["state"] == "queued"
    heading, first, *_ = me.cli("ps").ok().splitlines()
    assert first[heading.index("NODE") :].startswith(nodes[0])
    late = me.cli("new late --size small")
    assert late.status == 75 and "no room in the cluster; Nomad says: memory exhausted" in late.err

    jobs = [cluster.ask("GET", f"job/{job}") for job in cluster.jobs("box")]
    reserved = [job["TaskGroups"][0]["Tasks"][0]["Resources"] for job in jobs]
    assert [(it["CPU"], it["MemoryMB"]) for it in reserved] == [(1000, 1024 + 256)] * 6
    assert not any(word in json.dumps(jobs) for word in ("hunter2", "WORD", cluster.variables["NOMAD_TOKEN"]))

    me.ssh("fan-1", "touch /wrk/go").ok()
    assert [box["status"] for box in me.json("wait", *names)] == ["done"] * 7
    assert [lines(me, name) for name in names] == [["2retnuh"]] * 7


def test_a_box_sleeps_and_forks_on_its_node_and_a_drained_node_gives_it_up_whole(me, cluster):
    me.ssh("mover::small", "bash -e", stdin=ODD_FILES).ok()
    home = me.box("mover")["node"]
    me.cli("fork mover twin").ok()
    assert me.box("twin")["node"] == home and me.ssh("twin", "cat file").ok() == "work\n"
    me.cli("suspend twin").ok()
    eventually(lambda: len(cluster.jobs("box")) == 1, "the sleeper reserve nothing")
    eventually(lambda: len(cluster.nodes[home].files()) == 2, "the fork's own snapshot go")
    me.cli("move mover nort").refused(3, "did you mean north?")

    away = cluster.other(home)
    with cluster.drained(home):
        me.await_box("mover", state="suspended", node=home)
        # The daemon hears that the drain is over a moment after the test does.
        eventually(lambda: "is being drained" not in me.ssh("mover", "true").err, "the daemon see the drain end")
        assert "is drained" in me.ssh("mover", "true").err
        me.cli("move mover", away.name).ok()
        assert cluster.await_node(home)["SchedulingEligibility"] == "ineligible"
        found = me.ssh("mover", "bash", stdin=LOOK_AT_THEM)
        assert found.out == f"work\n2\n{5 << 30} 0\n12 34 4750\n/etc/apt:\nb'kept'\n"
        assert me.box("mover")["node"] == away.name
        assert len(away.files()) == len(cluster.nodes[home].files()) == 1
    eventually(lambda: me.cli("resume twin").status == 0, "the node take work again")
    assert me.box("twin")["node"] == home


def test_a_run_loses_nothing_to_a_partition_or_a_new_daemon(me, cluster, daemon):
    home, jobs = start_counting(me, "steady")["node"], cluster.jobs("box")
    # Nomad would kill a task that it still took for pending when the partition began.
    assert [it["ClientStatus"] for it in cluster.ask("GET", f"job/{jobs[0]}/allocations")] == ["running"]
    me.cli("move steady", cluster.other(home).name).refused(4, "would end steady's run")
    with cluster.nodes[home].cut_off():
        assert f"its node {home} is lost" in me.await_box("steady", node_lost=True)["message"]
        daemon.restart_in_place()
        me.ssh("steady", "true").refused(125, "which is lost")
        assert "which is lost" in me.cli("restart steady").err
        before = len(lines(me, "steady"))
    me.await_box("steady", node_lost=False, status="working")
    eventually(lambda: len(lines(me, "steady")) > before, "the run go on")
    assert cluster.jobs("box") == jobs
    finish_counting(me, "steady")


def test_a_users_image_is_built_on_a_node_and_runs_on_one(me):
    me.cli("image build own", stdin=tar_of({"Dockerfile": "FROM scratch\nCOPY Dockerfile /\nENV KIND=bird"})).ok()
    me.cli("rm --purge image-builder").ok()
    assert me.ssh("mine:own:small", "echo $KIND; head -1 /Dockerfile").ok() == "bird\nFROM scratch\n"
    me.cli("image rm own").ok()
