"""What stands between a container and the host."""

import json
from pathlib import Path

import pytest

from hopd.catalog.image import Image
from hopd.drivers import BoxSpec
from hopd.drivers.container.bundle import MAX_PROCESSES, STAGE, runc_config
from hopd.system.programs import find_program


def test_its_root_is_nobody_on_the_host_and_is_filtered(alice, daemon):
    alice.ssh("jail::small", "true").ok()
    status = Path(f"/proc/{daemon.machine_processes()[0]}/status").read_text()
    assert "Uid:\t0" not in status and "Seccomp:\t2" in status
    for command in ("unshare --user true", "sudo unshare --net true", "sudo nft flush ruleset", "sudo dmesg"):
        assert "not permitted" in alice.ssh("jail", command).err


def test_its_cpu_and_processes_are_limited(alice):
    limits = "cd /sys/fs/cgroup; cat cpu.max pids.max 2>/dev/null || cat cpu/cpu.cfs_{quota,period}_us pids/pids.max"
    assert alice.ssh("jail::small", limits).ok().split() == ["100000", "100000", str(MAX_PROCESSES)]


def test_drivers_says_which_is_in_use(alice):
    listing = {it["name"]: it for it in alice.json("drivers")}
    assert (listing["container"]["state"], listing["vm"]["state"]) == ("ready", "available")
    assert listing["vm"]["capabilities"]["own_kernel"] and not listing["container"]["capabilities"]["own_kernel"]


def test_a_tree_of_any_depth_is_removed(alice, daemon):
    alice.ssh("deep", "python3", stdin="import os\nfor _ in range(3000): os.mkdir('d'); os.chdir('d')").ok()
    box_id = alice.box("deep")["id"]
    alice.cli("rm --purge deep").ok()
    assert not (daemon.state / "boxes" / box_id).exists()


def test_a_suspend_keeps_the_disk_and_says_that_processes_are_lost(alice):
    alice.ssh("sleeper", "echo kept > file; nohup sleep 600 >/dev/null 2>&1 &").ok()
    assert "processes have ended" in alice.cli("suspend sleeper").ok()
    woken = alice.ssh("sleeper", "cat file; pgrep -x sleep")
    assert woken.out == "kept\n" and "ends its processes" in woken.err


def test_a_fork_has_the_disk_and_its_source_goes_on(alice):
    writer = "while :; do date >> /wrk/log; date >> log; done"
    alice.ssh("source", f"echo kept > file; sudo rm /etc/issue; nohup sh -c '{writer}' >/dev/null 2>&1 &").ok()
    assert "not the processes" in alice.cli("fork source copy").err
    assert alice.ssh("copy", "cat file; hostname; ls /etc/issue; sudo id -u").out == "kept\ncopy\n0\n"
    alice.ssh("source", "pkill -f '^sh -c while'").ok()


def test_only_a_box_with_no_process_to_lose_is_suspended_for_idleness(own_daemon):
    person = own_daemon("--driver", "container", "--idle-suspend", "1").start().person("alice")
    person.ssh("server", "nohup sleep 600 >/dev/null 2>&1 &").ok()
    for _ in range(2):
        person.ssh("empty", "true").ok()
        person.await_box("empty", state="suspended")
    assert person.box("server")["state"] == "running"


def test_a_box_is_not_started_by_another_driver(own_daemon):
    daemon = own_daemon("--driver", "container").start()
    person = daemon.person("alice")
    person.ssh("made", "true").ok()
    daemon.stop()
    daemon.flags = ()
    daemon.start()
    assert "serve with --driver container" in person.ssh("made", "true").err


@pytest.mark.extended
def test_its_limits_hold_under_cgroup_v2_too(own_daemon):
    """The host may have only v1, so runc is given the same configuration inside a VM, whose kernel has v2."""
    person = own_daemon().start().person("alice")
    config = runc_config(BoxSpec(folder=Path(), image=Image("", "", Path()), cpus=1, memory_mb=256), "inner")
    config["process"]["args"] = ["sh", "-c", "cd /sys/fs/cgroup; cat memory.max memory.swap.max cpu.max pids.max"]
    config["linux"]["resources"]["memory"]["swap"] = 256 << 20
    person.ssh("outer", "cat > runc; chmod +x runc", stdin=Path(find_program("runc")).read_bytes()).ok()
    person.ssh("outer", "cat > config.json", stdin=json.dumps(config)).ok()
    stage = f"mkdir {STAGE}; mount -t tmpfs stage {STAGE}; mkdir {STAGE}/root {STAGE}/handover; touch {STAGE}/fuse"
    stage += f"; mount --bind / {STAGE}/root"
    limits = person.ssh("outer", f"sudo sh -c '{stage}; ./runc run --no-new-keyring inner'").ok()
    assert limits.split() == [str(256 << 20), "0", "100000", "100000", str(MAX_PROCESSES)]
