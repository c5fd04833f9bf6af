"""What stands between a container and the host."""

from pathlib import Path

from hopd.drivers.container.bundle import MAX_PROCESSES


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
