"""QEMU's command line."""

import json
import os
import re
from functools import cache
from pathlib import Path

from hopd.drivers.protocol import BoxSpec
from hopd.programs import find_program
from hopd.sandbox import confine, system_files

CONSOLE_SIZE = 64 * 1024


def qemu_command(spec: BoxSpec, accel: str, *, monitor: int, link: int, info: int) -> list[str]:
    """The three numbers are descriptors: two listening sockets, and a file where bubblewrap notes QEMU's id."""
    kernel_options = "console=ttyS0 quiet loglevel=4 panic=-1 reboot=t random.trust_cpu=on"
    if accel == "tcg":
        # The kernel's own calibration often hangs under emulation.
        kernel_options += f" tsc_early_khz={_tsc_khz()} tsc=reliable mitigations=off cryptomgr.notests"
    base = {"driver": "raw", "read-only": True, "file": {"driver": "file", "filename": "/root.ext4", "locking": "off"}}
    # The backing file is named here and never in the disk's header, which a subverted QEMU could rewrite.
    disk = {
        "node-name": "disk",
        "driver": "qcow2",
        "discard": "unmap",
        "file": {"driver": "file", "filename": "/disk.qcow2", "discard": "unmap"},
        "backing": base,
    }
    qemu = [
        os.path.realpath(find_program("qemu-system-x86_64")),
        *("-nodefaults", "-no-user-config", "-display", "none"),
        *("-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"),
        *("-machine", "microvm,rtc=on", "-accel", "tcg,tb-size=256" if accel == "tcg" else "kvm", "-cpu", "max"),
        *("-smp", str(spec.cpus), "-m", f"{spec.memory_mb}M"),
        # A guest that halts or panics leaves QEMU paused, so that its console can still be read.
        *("-action", "reboot=shutdown,shutdown=pause"),
        *("-kernel", "/vmlinux", "-initrd", "/initrd", "-append", kernel_options),
        *("-chardev", f"ringbuf,id=console,size={CONSOLE_SIZE}", "-serial", "chardev:console"),
        *("-chardev", f"socket,id=monitor,fd={monitor},server=on,wait=off", "-mon", "chardev=monitor,mode=control"),
        *("-blockdev", json.dumps(disk), "-device", "virtio-blk-device,drive=disk"),
        *("-chardev", f"socket,id=link,fd={link},server=on,wait=off"),
        *("-device", "virtio-serial-device,max_ports=2", "-device", "virtserialport,chardev=link,name=link"),
    ]
    # Files are bound one by one, so that QEMU can plant nothing in a folder that the daemon reads.
    files = [
        *system_files(),
        *("--info-fd", str(info)),
        *("--ro-bind", str(spec.image.disk), "/root.ext4"),
        *("--ro-bind", str(spec.image.boot / "vmlinux"), "/vmlinux"),
        *("--ro-bind", str(spec.folder / "initrd"), "/initrd"),
        *("--bind", str(spec.folder / "disk.qcow2"), "/disk.qcow2"),
    ]
    if accel == "kvm":
        return confine(qemu, [*files, "--dev-bind", "/dev/kvm", "/dev/kvm"], os.stat("/dev/kvm").st_gid)
    return confine(qemu, files)


@cache
def _tsc_khz() -> int:
    """An emulated guest reads the host's TSC. BogoMIPS is twice its rate; "cpu MHz" varies with the load."""
    found = re.search(r"^bogomips\s*: ([\d.]+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return round(float(found[1]) * 500) if found else 2_000_000
