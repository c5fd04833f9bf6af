"""The `vm` driver: each box is a QEMU microvm."""

from hopd.drivers.qemu.driver import QemuDriver

__all__ = ["QemuDriver"]
