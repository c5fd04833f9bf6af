"""What is particular to the VM driver: booting, the probe, saved hardware, and where RAM is kept."""

import json
import os
import signal
from pathlib import Path

import anyio
import pytest

from hopd.drivers import BoxSpec, DriverConfig, DriverError
from hopd.drivers.qemu import QemuDriver, driver, folder, hardware, kvm
from hopd.drivers.qemu.initrd import make_initrd
from tests.support.daemon import after_mounts, daemon_at_work, patched
from tests.support.disks import own_disk
from tests.support.scenarios import LEAVE_MARKS, has_its_marks
from tests.support.waiting import eventually
from tests.system.test_drivers import bench_for, shell

pytestmark = pytest.mark.anyio
HANG = "#!/busybox sh\necho the-last-words; /busybox sleep 9999\n"


@pytest.fixture
async def bench():
    async with bench_for("vm", accel="tcg") as it:
        yield it


@pytest.mark.extended
async def test_the_initrd_lies_clear_of_the_firmwares_memory_whatever_its_size(bench, monkeypatch):
    monkeypatch.setattr(driver, "make_initrd", lambda image: make_initrd(image).ljust((40 << 20) - 4, b"\0"))
    async with shell(bench.keep(await bench.driver.start(bench.spec()))) as run:
        log = await run("sudo dmesg")
        assert await run("cat /proc/sys/kernel/tainted") == "0\n"
    assert "RAMDISK: [mem 0x08000000-0x0a7fffff]" in log and "ACPI: DSDT" in log and "Bad page" not in log


async def test_saved_memory_wakes_on_the_hardware_that_it_was_saved_on(bench, monkeypatch):
    spec = bench.spec()
    machine = bench.keep(await bench.driver.start(spec))
    async with shell(machine) as run:
        await run("echo memory > /dev/shm/file")
    await machine.suspend()
    monkeypatch.setattr(hardware, "_DEVICES", ("virtio-rng-device", *hardware._DEVICES))
    monkeypatch.setitem(hardware._CPU_MODELS, "tcg", "qemu64")
    for _ in range(2):
        await bench.new_driver()
        machine = bench.keep(await bench.driver.restore(spec))
        assert b"\0max,erms=off\0" in Path(f"/proc/{machine.pid}/cmdline").read_bytes()
        async with shell(machine) as run:
            assert await run("cat /dev/shm/file") == "memory\n"
        await machine.suspend()


@pytest.mark.extended
async def test_the_probe_waits_for_a_slow_boot_and_reports_a_hang_with_its_console(bench, monkeypatch):
    """It is run on emulation here, since not every host has KVM."""
    slow = "for _ in $(/busybox seq 25); do echo slow; /busybox sleep 1; done\nset -e"
    script = Path(driver.__file__).with_name("init.sh").read_text()
    monkeypatch.setattr("hopd.drivers.qemu.initrd.INIT_SCRIPT", script.replace("set -e", slow))
    await bench.driver.probe(bench.image, "tcg", silence_limit=20)

    monkeypatch.setattr("hopd.drivers.qemu.initrd.INIT_SCRIPT", HANG)
    with pytest.raises(DriverError, match="printed nothing for 10s") as failure:
        await bench.driver.probe(bench.image, "tcg", silence_limit=10)
    assert "the-last-words" in failure.value.detail and "Run /init" in failure.value.detail
    assert list((bench.folder / "driver").iterdir()) == []


async def test_the_probes_verdict_outlasts_a_reload_and_a_failure_ends_with_the_process(tmp_path, monkeypatch):
    outcomes = [DriverError("it hung", detail="the console"), None, None]

    async def probe():
        if failure := outcomes.pop(0):
            raise failure

    for _ in range(2):
        with pytest.raises(DriverError, match="it hung") as failure:
            await kvm.probe_once(tmp_path / "verdict", "10.0", probe)
        assert (failure.value.detail, len(outcomes)) == ("the console", 2)
    for pid, version, left in ((2, "10.0", 1), (3, "10.0", 1), (3, "11.1", 0)):
        monkeypatch.setattr(os, "getpid", lambda pid=pid: pid)
        await kvm.probe_once(tmp_path / "verdict", version, probe)
        assert len(outcomes) == left


@pytest.mark.extended
def test_a_boot_that_hangs_shows_the_end_of_its_console(own_daemon):
    hanging = patched(f"import hopd.drivers.qemu.initrd as initrd; initrd.INIT_SCRIPT = {HANG!r}")
    daemon = own_daemon("--boot-timeout", "30s", command=hanging).start()
    failed = daemon.person("alice").ssh("box::small", "true")
    assert failed.status == 125 and "did not answer" in failed.err and "the-last-words" in failed.err


@pytest.mark.extended
def test_a_vm_in_internal_error_is_ended_and_ps_says_why(own_daemon):
    """Emulation has no such errors of its own, but QEMU takes its run state from what it restores."""
    daemon = own_daemon("--accel", "tcg").start()
    person = daemon.person("alice")
    person.ssh("box::small", "echo kept > file; sync").ok()
    home = daemon.state / "boxes" / person.box("box")["id"]
    daemon.stop(signal.SIGKILL)

    async def break_it():
        (vms := QemuDriver(DriverConfig(folder=daemon.folder, accel="tcg"))).check_host()
        await vms.prepare(None)
        async with bench_for("vm", accel="tcg") as bench:
            spec = BoxSpec(folder=home, image=bench.image, cpus=1, memory_mb=1024)
        await (machine := await vms.adopt(spec)).suspend()
        await machine.release()
        saved, state = folder.read_devices(home)
        state = state.replace(b"\x07paused".ljust(16, b"\0"), b"\x0finternal-error\0")
        folder.write_devices(home, saved, state)
        machine = await vms.restore(spec)
        assert await machine.monitor.status() == "internal-error"
        await machine.release()

    anyio.run(break_it)
    daemon.start()
    assert "internal error" in json.dumps(person.await_box("box", state="off"))
    assert "internal error" in " ".join(person.cli("ps").ok().split())
    assert person.ssh("box", "cat file").ok() == "kept\n"


@pytest.mark.extended
def test_ram_is_not_written_back_and_still_has_room_on_a_disk_that_fills(api, templates):
    with own_disk("4g") as disk, daemon_at_work(api.url, under=disk, templates=templates) as daemon:
        person = daemon.start().person("alice")
        person.ssh("box::small", f"head -c 200M /dev/urandom > /dev/shm/big; {LEAVE_MARKS}").ok()
        box_id = person.box("box")["id"]
        ram, room = daemon.ram_of(box_id), daemon.state / "boxes" / box_id / "memory"
        assert ram.stat().st_dev != room.stat().st_dev
        assert " /ram tmpfs " in Path(f"/proc/{daemon.qemu_of(box_id)}/mounts").read_text()
        eventually(lambda: room.stat().st_blocks >= ram.stat().st_blocks, "room be held for a suspend")
        with open(disk / "filler", "wb") as filler:
            free = os.statvfs(disk)
            os.posix_fallocate(filler.fileno(), 0, free.f_bavail * free.f_bsize - (40 << 20))
        person.cli("suspend box").ok()
        (disk / "filler").unlink()
        assert has_its_marks(person, "box")


@pytest.mark.extended
def test_a_host_that_runs_out_of_memory_suspends_a_working_box_until_it_has_some(own_daemon, tmp_path):
    real = Path("/proc/meminfo").read_text()

    def leave(mebibytes):
        lines = [line for line in real.splitlines() if not line.startswith(("MemAvailable", "SwapFree"))]
        with open(meminfo, "r+") as file:  # In place, since it is mounted, and whole at every moment.
            file.write("\n".join([f"MemAvailable: {mebibytes << 10:12} kB", *lines]) + "\n")

    (meminfo := tmp_path / "meminfo").touch()
    leave(8000)
    command = after_mounts(f"mount --bind {meminfo} /proc/meminfo")
    person = own_daemon(command=command).start().person("alice")
    person.cli("new box --size small --always-on").ok()
    person.ssh("box", LEAVE_MARKS).ok()
    leave(100)
    assert "until the host has memory" in json.dumps(person.await_box("box", state="suspended"))
    refused = person.cli("new other --size small")
    assert refused.status == 75 and "short of memory" in refused.err
    leave(8000)
    person.await_box("box", state="running")
    assert has_its_marks(person, "box")
