"""A box's QEMU, kernel and image, with a shell on the serial port in place of hopd's supervisor."""

import shlex
from contextlib import contextmanager
from unittest.mock import patch

from anyio.from_thread import start_blocking_portal

from hopd.catalog.builds import Catalog
from hopd.drivers import BoxSpec, DriverConfig
from hopd.drivers.qemu import QemuDriver, initrd
from tests.support.daemon import IMAGE_DIR


def base_image():
    catalog = Catalog(IMAGE_DIR)
    return catalog.require(catalog.recipe("base"))


@contextmanager
def plain_vm(folder, command):
    """Yields the port. At each line that it is sent, the VM runs `command` with the port as its input and output."""
    step = f"$bb chroot /disk sh -c {shlex.quote(command)} <&3 >&3"
    loop = f"exec 3<>/disk$link; echo >&3; while read <&3; do {step}; done\n"
    driver = QemuDriver(DriverConfig(folder=folder / "plain-driver"))
    spec = BoxSpec(folder=folder / "plain", image=base_image(), cpus=2, memory_mb=2048)
    spec.folder.mkdir()
    script = initrd.INIT_SCRIPT.rpartition("exec ")[0] + loop
    with start_blocking_portal() as portal, patch.object(initrd, "INIT_SCRIPT", script):
        portal.call(driver.prepare, spec.image)
        machine = portal.call(driver.start, spec)
        try:
            with portal.call(machine.connect) as port:
                port.settimeout(600)
                port.recv(1)
                yield port
        finally:
            portal.call(machine.kill)
            portal.call(machine.release)
