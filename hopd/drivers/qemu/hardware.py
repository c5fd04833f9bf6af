"""The virtual hardware that a guest sees. Saved memory needs the same hardware, so the two are stored together."""

import json
import re
from dataclasses import asdict, dataclass, replace
from pathlib import Path

# On microvm a device's address follows from its place in this list.
_DEVICES = (
    "virtio-balloon-device,free-page-reporting=on",
    "virtio-blk-device,drive=disk",
    "virtio-serial-device,max_ports=2",
    "virtserialport,chardev=link,name=link",
)
_TOOLS_DISK = "virtio-blk-device,drive=tools"
_MACHINES = {
    "kvm": "microvm,rtc=on",
    # Neither the firmware nor Linux sets up the legacy interrupt controller. If the firmware is quick, that controller
    # delivers the timer's first tick as vector 0, and the kernel dies of a "divide error".
    "tcg": "microvm,rtc=on,pic=off",
}
_CPU_MODELS = {
    # Nested virtualisation and the performance counters are code in the host's kernel that no box needs to reach.
    "kvm": "host,vmx=off,svm=off,pmu=off",
    # With ERMS a guest copies memory with `rep movsb`, which TCG emulates one byte at a time.
    "tcg": "max,erms=off",
}


@dataclass(frozen=True, kw_only=True)
class Hardware:
    accel: str
    machine: str
    cpu: str
    devices: tuple[str, ...]
    needs: tuple[str, ...]
    """What the host must offer: QEMU's series, since microvm has no versioned types, and on KVM the CPU's flags."""

    @classmethod
    def for_new_vm(cls, accel: str, qemu_series: str, has_tools: bool = False) -> "Hardware":
        devices = (*_DEVICES, _TOOLS_DISK) if has_tools else _DEVICES
        needed_flags = cpu_flags() if accel == "kvm" else []
        needs = (f"qemu-{qemu_series}", *needed_flags)
        return cls(accel=accel, machine=_MACHINES[accel], cpu=_CPU_MODELS[accel], devices=devices, needs=needs)

    @classmethod
    def unrecorded(cls, accel: str, needs: tuple[str, ...]) -> "Hardware":
        """Returns the hardware of the releases that did not record theirs.

        Users have memory that was saved on this hardware, so never change it.
        """
        devices = (
            "virtio-balloon-device,free-page-reporting=on",
            "virtio-blk-device,drive=disk",
            "virtio-serial-device,max_ports=2",
            "virtserialport,chardev=link,name=link",
        )
        cpu = "max" if accel == "kvm" else "max,erms=off"
        return cls(accel=accel, machine="microvm,rtc=on", cpu=cpu, devices=devices, needs=needs)

    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def decode(cls, record: bytes) -> "Hardware":
        """Reads `encode`'s JSON, or the older line of words: the accelerator, then the needs. Raises ValueError."""
        if record.startswith((b"kvm ", b"tcg ")):
            accel, *needs = record.decode().split()
            return cls.unrecorded(accel, tuple(needs))
        try:
            hardware = cls(**json.loads(record))
            return replace(hardware, devices=tuple(hardware.devices), needs=tuple(hardware.needs))
        except TypeError as error:
            raise ValueError(str(error)) from None

    def missing_on_this_host(self, qemu_series: str) -> list[str]:
        """Returns the needs that this host does not meet. Extra CPU flags, as from a new kernel, do no harm."""
        return sorted(set(self.needs) - {f"qemu-{qemu_series}", *cpu_flags()})


def cpu_flags() -> list[str]:
    match = re.search(r"^flags\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return sorted(match[1].split()) if match else []
