"""A running VM, beside stock sshd and beside the bare serial port that its link runs on."""

import time
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

from anyio.from_thread import start_blocking_portal

from hopd.catalog.builds import Catalog
from hopd.drivers import BoxSpec, DriverConfig
from hopd.drivers.qemu import QemuDriver, initrd
from tests.bench.figures import Ratio, alternately, timed
from tests.bench.ssh import SAME, guest_call, stock_sshd
from tests.support.daemon import IMAGE_DIR

DRIVER, FLAGS = "vm", ("--idle-suspend", "0")
BULK_MIB = 128
BULK = f"dd if=/dev/zero bs=64K count={BULK_MIB * 16} status=none"


@contextmanager
def raw_port(folder):
    """The same VM with no supervisor: at each line that it is sent, it writes straight to the port."""
    loop = f"exec 3<>$link; echo >&3; while read <&3; do $bb chroot /disk {BULK} >&3; done\n"
    catalog, driver = Catalog(IMAGE_DIR), QemuDriver(DriverConfig(folder=folder / "raw-driver"))
    spec = BoxSpec(folder=folder / "raw", image=catalog.require(catalog.recipe("base")), cpus=2, memory_mb=2048)
    spec.folder.mkdir()
    script = initrd.INIT_SCRIPT.rpartition("exec ")[0] + loop.replace("$link", "/disk$link")
    with start_blocking_portal() as portal, patch.object(initrd, "INIT_SCRIPT", script):
        portal.call(driver.prepare, spec.image)
        machine = portal.call(driver.start, spec)
        try:
            with portal.call(machine.connect) as port:
                port.settimeout(120)
                port.recv(1)

                def rate():
                    started, left = time.perf_counter(), BULK_MIB << 20
                    port.send(b"\n")
                    while left:
                        left -= len(port.recv(1 << 20))
                    return BULK_MIB / (time.perf_counter() - started)

                yield rate
        finally:
            portal.call(machine.kill)
            portal.call(machine.release)


def _rate(box, command):
    return BULK_MIB / timed((*box, command))


def measure(daemon, person):
    person.ssh("box", "true").ok()
    box = person.argv("box", options=SAME)
    with stock_sshd(daemon.folder, person.key) as sshd:
        ours, theirs = alternately(40, lambda: timed((*box, "true")), lambda: timed((*sshd, "true")))
    yield Ratio("ssh box true", ours, "sshd", theirs, at_most=1.5)
    with raw_port(daemon.folder) as raw:
        drained = f"{BULK} | python3 -ISc 'import os\nwhile os.read(0, 1 << 16): pass'"
        ours, piped, theirs = alternately(5, *(partial(_rate, box, it) for it in (BULK, drained)), raw)
    yield Ratio("bulk output", ours, "raw virtio-serial", theirs, at_least=0.2, unit="MiB/s")
    yield Ratio("a pipe in the guest, only read", piped, "raw virtio-serial", theirs, unit="MiB/s")
    yield guest_call(person, "box", 20)
