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
    """Returns the command that runs the box's QEMU, confined by bubblewrap.

    `monitor` and `link` are the descriptors of two listening sockets. `info` is the descriptor of a file in which
    bubblewrap records QEMU's pid. `origin` is the descriptor of a sealed memory to share.
    """
    ram = f"{RAM_PATH},share=on" if origin is None else f"/fd/{origin},share=off"
    shared_layers = layers(spec.folder)
    tools = spec.image.tools
    nodes = _disk_nodes([layer.name for layer in shared_layers])
    if tools:
        nodes.append(_TOOLS_NODE)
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
    ]
    if restoring:
        qemu += ["-S", "-incoming", "defer"]
    else:
        qemu += _boot_options(spec, hardware)
    qemu += [
        *("-chardev", f"ringbuf,id=console,size={CONSOLE_SIZE}", "-serial", "chardev:console"),
        *("-chardev", f"socket,id=monitor,fd={monitor},server=on,wait=off", "-qmp", "chardev:monitor"),
        *("-chardev", f"socket,id=link,fd={link},server=on,wait=off"),
    ]
    for node in nodes:
        qemu += ["-blockdev", json.dumps(node)]
    for device in hardware.devices:
        qemu += ["-device", device]

    # Files are bound one by one, so that QEMU can plant nothing in a folder that the daemon reads.
    files = [*system_files(), *private_tmpfs(os.path.dirname(RAM_PATH), spec.memory_mb << 20)]
    if origin is not None:
        # QEMU opens its RAM only by a path, and a memfd has none but this. The folder lists QEMU's own descriptors.
        files += ["--ro-bind", "/proc/self/fd", "/fd"]
    files += ["--info-fd", str(info)]
    files += ["--ro-bind", str(spec.image.disk), "/root.ext4"]
    files += ["--ro-bind", str((tools or spec.image).boot / "vmlinux"), "/vmlinux"]
    if tools:
        files += ["--ro-bind", str(tools.disk), "/tools.ext4"]
    if not restoring:
        files += ["--ro-bind", str(spec.folder / INITRD), "/initrd"]
    for layer in shared_layers:
        files += ["--ro-bind", str(layer), f"/{layer.name}"]
    files += ["--bind", str(spec.folder / DISK), f"/{DISK}"]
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
    """Returns the name of the block node below the box's own disk."""
    shared_layers = layers(folder)
    return shared_layers[-1].stem if shared_layers else "root"


def _disk_nodes(layer_names: list[str]) -> list[dict[str, object]]:
    """Returns the chain of block nodes: the image, the shared layers, and then the box's own disk.

    Each backing file is named here and never in a qcow2 header, which a subverted QEMU could rewrite.
    """
    nodes: list[dict[str, object]] = []
    backing = None
    for name in ("root.ext4", *layer_names, DISK):
        is_writable = name == DISK
        options: dict[str, object] = {"discard": "unmap"} if is_writable else {"read-only": True}
        file = {"driver": "file", "filename": f"/{name}", "locking": "on" if is_writable else "off", **options}
        disk_format = {"driver": "qcow2", "backing": backing} if backing else {"driver": "raw"}
        node_name = name.partition(".")[0]
        nodes.append({"node-name": node_name, "file": file, **disk_format, **options})
        backing = node_name
    return nodes


@cache
def _tsc_khz() -> int:
    """Returns the rate of the host's TSC in kHz. An emulated guest reads the host's TSC.

    BogoMIPS is twice that rate. "cpu MHz" is not used, since it varies with the load.
    """
    bogomips = re.search(r"^bogomips\s*: ([\d.]+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return round(float(bogomips[1]) * 500) if bogomips else 2_000_000
