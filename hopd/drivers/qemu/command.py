"""QEMU's command line."""

import json
import os
import re
from functools import cache
from pathlib import Path

from hopd.drivers.protocol import BoxSpec
from hopd.drivers.qemu.folder import DISK, INITRD, MEMORY, layers
from hopd.programs import find_program
from hopd.sandbox import confine, system_files

CONSOLE_SIZE = 64 * 1024


def qemu_command(spec: BoxSpec, accel: str, *, restoring: bool, monitor: int, link: int, info: int) -> list[str]:
    """The three numbers are descriptors: two listening sockets, and a file where bubblewrap notes QEMU's id."""
    kernel_options = "console=ttyS0 quiet loglevel=4 panic=-1 reboot=t random.trust_cpu=on"
    if accel == "tcg":
        # The kernel's own calibration often hangs under emulation.
        kernel_options += f" tsc_early_khz={_tsc_khz()} tsc=reliable mitigations=off cryptomgr.notests"
    shared = layers(spec.folder)
    qemu = [
        os.path.realpath(find_program("qemu-system-x86_64")),
        *("-nodefaults", "-no-user-config", "-display", "none"),
        *("-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"),
        *("-machine", "microvm,rtc=on,memory-backend=ram"),
        # Told of fast string moves, a guest copies memory a byte at a time, which emulation takes literally.
        # With a thread for each CPU, one can run stale code while the kernel patches itself on another, and panic.
        *(
            ("-accel", "tcg,thread=single,tb-size=256", "-cpu", "max,erms=off")
            if accel == "tcg"
            else ("-accel", "kvm", "-cpu", "max")
        ),
        *("-smp", str(spec.cpus), "-m", f"{spec.memory_mb}M"),
        # With memory in a file, a save has only the devices' state to write.
        *("-object", f"memory-backend-file,id=ram,mem-path=/{MEMORY},size={spec.memory_mb}M,share=on"),
        *("-device", "virtio-balloon-device,free-page-reporting=on"),
        *(("-S", "-incoming", "defer") if restoring else ()),
        # A guest that halts or panics leaves QEMU paused, so that its console can still be read.
        *("-action", "reboot=shutdown,shutdown=pause"),
        *("-kernel", "/vmlinux", "-initrd", "/initrd", "-append", kernel_options),
        *("-chardev", f"ringbuf,id=console,size={CONSOLE_SIZE}", "-serial", "chardev:console"),
        *("-chardev", f"socket,id=monitor,fd={monitor},server=on,wait=off", "-mon", "chardev=monitor,mode=control"),
        *(word for node in _disk_nodes([layer.name for layer in shared]) for word in ("-blockdev", json.dumps(node))),
        *("-device", "virtio-blk-device,drive=disk"),
        *("-chardev", f"socket,id=link,fd={link},server=on,wait=off"),
        *("-device", "virtio-serial-device,max_ports=2", "-device", "virtserialport,chardev=link,name=link"),
    ]
    # Files are bound one by one, so that QEMU can plant nothing in a folder that the daemon reads.
    files = [
        *system_files(),
        *("--info-fd", str(info)),
        *("--ro-bind", str(spec.image.disk), "/root.ext4"),
        *("--ro-bind", str(spec.image.boot / "vmlinux"), "/vmlinux"),
        *("--ro-bind", str(spec.folder / INITRD), "/initrd"),
        *(word for layer in shared for word in ("--ro-bind", str(layer), f"/{layer.name}")),
        *(word for name in (DISK, MEMORY) for word in ("--bind", str(spec.folder / name), f"/{name}")),
    ]
    if accel == "kvm":
        return confine(qemu, [*files, "--dev-bind", "/dev/kvm", "/dev/kvm"], os.stat("/dev/kvm").st_gid)
    return confine(qemu, files)


def _disk_nodes(layer_names: list[str]) -> list[dict[str, object]]:
    """Each backing file is named here and never in a header, which a subverted QEMU could rewrite."""

    def node(name: str, below: str | None, options: dict[str, object]) -> dict[str, object]:
        file = {"driver": "file", "filename": f"/{name}", "locking": "on" if name == DISK else "off", **options}
        kind = {"driver": "qcow2", "backing": below} if below else {"driver": "raw"}
        return {"node-name": name.partition(".")[0], "file": file, **kind, **options}

    names = ["root.ext4", *layer_names, DISK]
    belows = [None, *(name.partition(".")[0] for name in names[:-1])]
    return [
        node(name, below, {"discard": "unmap"} if name == DISK else {"read-only": True})
        for name, below in zip(names, belows, strict=True)
    ]


@cache
def _tsc_khz() -> int:
    """An emulated guest reads the host's TSC. BogoMIPS is twice its rate; "cpu MHz" varies with the load."""
    found = re.search(r"^bogomips\s*: ([\d.]+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return round(float(found[1]) * 500) if found else 2_000_000
