"""QEMU's command line."""

import json
import os
import re
from functools import cache
from pathlib import Path

from hopd.drivers.protocol import BoxSpec
from hopd.drivers.qemu.folder import DISK, INITRD, layers
from hopd.drivers.qemu.hardware import Hardware
from hopd.drivers.qemu.ram import RAM_PATH
from hopd.system.confinement import confine, private_tmpfs, system_files
from hopd.system.programs import find_program

CONSOLE_SIZE = 64 * 1024
# With -initrd, QEMU puts the file at the very top of RAM, over the ACPI tables that newer firmware keeps there. This
# address is above the kernel, which ends near 70 MiB, and far below the top of the smallest box.
_INITRD_ADDRESS = 128 << 20
_TOOLS_FILE = {"driver": "file", "filename": "/tools.ext4", "locking": "off"}
_TOOLS_NODE: dict[str, object] = {"node-name": "tools", "driver": "raw", "read-only": True, "file": _TOOLS_FILE}


def qemu_command(
    spec: BoxSpec, hardware: Hardware, *, restoring: bool, monitor: int, link: int, info: int, origin: int | None = None
) -> list[str]:
    """`monitor`, `link` and `info` are descriptors: two listening sockets, and a file for bubblewrap's pid record.

    `origin` is the descriptor of a sealed memory to share.
    """
    ram = f"{RAM_PATH},share=on" if origin is None else f"/fd/{origin},share=off"
    shared, tools = layers(spec.folder), spec.image.tools
    nodes = _disk_nodes([layer.name for layer in shared]) + [_TOOLS_NODE] * bool(tools)
    qemu = [
        os.path.realpath(find_program("qemu-system-x86_64")),
        *("-nodefaults", "-no-user-config", "-display", "none"),
        *("-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"),
        *("-machine", f"{hardware.machine},memory-backend=ram"),
        # With a thread for each CPU, one can run stale code while the kernel patches itself on another, and panic.
        *("-accel", "kvm" if hardware.accel == "kvm" else "tcg,thread=single,tb-size=256"),
        *("-cpu", hardware.cpu, "-smp", str(spec.cpus), "-m", f"{spec.memory_mb}M"),
        *("-object", f"memory-backend-file,id=ram,size={spec.memory_mb}M,mem-path={ram}"),
        # A guest that halts or panics leaves QEMU paused, so that its console can still be read.
        *("-action", "reboot=shutdown,shutdown=pause"),
        *("-kernel", "/vmlinux"),
        *(("-S", "-incoming", "defer") if restoring else _boot_options(spec, hardware)),
        *("-chardev", f"ringbuf,id=console,size={CONSOLE_SIZE}", "-serial", "chardev:console"),
        *("-chardev", f"socket,id=monitor,fd={monitor},server=on,wait=off", "-qmp", "chardev:monitor"),
        *("-chardev", f"socket,id=link,fd={link},server=on,wait=off"),
        *(word for node in nodes for word in ("-blockdev", json.dumps(node))),
        *(word for device in hardware.devices for word in ("-device", device)),
    ]
    # Files are bound one by one, so that QEMU can plant nothing in a folder that the daemon reads.
    files = [
        *system_files(),
        *private_tmpfs(os.path.dirname(RAM_PATH), spec.memory_mb << 20),
        # QEMU opens its RAM only by a path, and a memfd has none but this. The folder lists QEMU's own descriptors.
        *(() if origin is None else ("--ro-bind", "/proc/self/fd", "/fd")),
        *("--info-fd", str(info)),
        *("--ro-bind", str(spec.image.disk), "/root.ext4"),
        *("--ro-bind", str((tools or spec.image).boot / "vmlinux"), "/vmlinux"),
        *(("--ro-bind", str(tools.disk), "/tools.ext4") if tools else ()),
        *(() if restoring else ("--ro-bind", str(spec.folder / INITRD), "/initrd")),
        *(word for layer in shared for word in ("--ro-bind", str(layer), f"/{layer.name}")),
        *("--bind", str(spec.folder / DISK), f"/{DISK}"),
    ]
    if hardware.accel == "kvm":
        return confine(qemu, [*files, "--dev-bind", "/dev/kvm", "/dev/kvm"], os.stat("/dev/kvm").st_gid)
    return confine(qemu, files)


def _boot_options(spec: BoxSpec, hardware: Hardware) -> tuple[str, ...]:
    # The kernel is not told to be quiet: when a boot hangs, its last lines are the only evidence.
    kernel = "console=ttyS0 earlyprintk=ttyS0 panic=-1 reboot=t random.trust_cpu=on"
    # Linux reserves its initrd before it reads initrdmem. Without memmap it would hand out those pages twice.
    size = (spec.folder / INITRD).stat().st_size
    kernel += f" initrdmem={_INITRD_ADDRESS:#x},{size} memmap={(size >> 20) + 1}M${_INITRD_ADDRESS:#x}"
    if hardware.accel == "tcg":
        # The kernel's own calibration often hangs under emulation.
        kernel += f" tsc_early_khz={_tsc_khz()} tsc=reliable mitigations=off cryptomgr.notests"
    return "-device", f"loader,file=/initrd,addr={_INITRD_ADDRESS:#x},force-raw=on", "-append", kernel


def backing_node(folder: Path) -> str:
    """The name of the block node below the box's own disk."""
    return ["root", *(layer.stem for layer in layers(folder))][-1]


def _disk_nodes(layer_names: list[str]) -> list[dict[str, object]]:
    """Each backing file is named here and never in a header, which a subverted QEMU could rewrite."""

    def node(name: str, backing: str | None, options: dict[str, object]) -> dict[str, object]:
        file = {"driver": "file", "filename": f"/{name}", "locking": "on" if name == DISK else "off", **options}
        kind = {"driver": "qcow2", "backing": backing} if backing else {"driver": "raw"}
        return {"node-name": name.partition(".")[0], "file": file, **kind, **options}

    names = ["root.ext4", *layer_names, DISK]
    backings = [None, *(name.partition(".")[0] for name in names[:-1])]
    return [
        node(name, backing, {"discard": "unmap"} if name == DISK else {"read-only": True})
        for name, backing in zip(names, backings, strict=True)
    ]


@cache
def _tsc_khz() -> int:
    """An emulated guest reads the host's TSC. BogoMIPS is twice its rate; "cpu MHz" varies with the load."""
    found = re.search(r"^bogomips\s*: ([\d.]+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return round(float(found[1]) * 500) if found else 2_000_000
