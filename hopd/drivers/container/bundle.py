"""runc's configuration for a box."""

import errno
import os
from typing import Any

from box_guest.protocol import TOOLS_MOUNT
from hopd.drivers.guest_package import START
from hopd.drivers.protocol import BoxSpec
from hopd.system.confinement import FIRST_BOX_ID

STAGE = "/run/hopd-stage"
"""A folder that is empty on the host.

In each box's mount namespace, it holds the image, the overlay root, the tools and box-guest.
"""
MAX_PROCESSES = 4096
_CPU_PERIOD = 100_000
_CAPABILITIES = [
    f"CAP_{name}"
    for name in (
        *("AUDIT_WRITE", "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "NET_BIND_SERVICE", "SETFCAP"),
        *("SETGID", "SETPCAP", "SETUID", "SYS_CHROOT"),
        "NET_ADMIN",  # To set up the TCP redirect. The supervisor drops it afterwards.
        "SYS_ADMIN",  # For /wrk and the host name.
    )
]
# The parts of the kernel that a box has no need of, and through which containers have most often been escaped.
_DENIED_SYSCALLS = (
    *("acct", "add_key", "bpf", "clock_adjtime", "clock_settime", "delete_module", "fanotify_init", "finit_module"),
    *("init_module", "io_uring_enter", "io_uring_register", "io_uring_setup", "ioperm", "iopl", "kexec_file_load"),
    *("kexec_load", "keyctl", "lookup_dcookie", "modify_ldt", "open_by_handle_at", "perf_event_open", "pivot_root"),
    *("quotactl", "quotactl_fd", "reboot", "request_key", "setns", "settimeofday", "swapoff", "swapon", "syslog"),
    *("uselib", "userfaultfd"),
)
# These fail with ENOSYS, so that programs fall back to older calls whose arguments can be filtered.
_ENOSYS_SYSCALLS = ("clone3", "fsconfig", "fsmount", "fsopen", "fspick", "mount_setattr", "move_mount", "open_tree")
_NEW_NAMESPACES = (0x02000000, 0x10000000, 0x40000000)  # Cgroup, user and network.
_SOCKET_FAMILIES = (1, 2, 10, 16)  # Unix, IPv4, IPv6 and netlink.


def runc_config(spec: BoxSpec, name: str) -> dict[str, Any]:
    """Returns the content of the box's config.json. `name` is the container's name."""
    ids = [{"containerID": 0, "hostID": FIRST_BOX_ID, "size": 0x10000}]
    programs = f"{TOOLS_MOUNT}/bin" if spec.image.tools else "/usr/bin"
    memory = spec.memory_mb << 20
    memory_limits = {"limit": memory}
    if _has_swap_accounting():
        memory_limits["swap"] = memory
    masked_in_proc = [f"/proc/{entry}" for entry in ("acpi", "kcore", "keys", "scsi", "timer_list")]
    return {
        "ociVersion": "1.0.2",
        "root": {"path": f"{STAGE}/root"},
        "hostname": "box",
        "process": {
            "user": {"uid": 0, "gid": 0, "umask": 0o022},
            "args": [f"{programs}/sh", "-c", f"cp -r /run/.handover /run/box-guest && exec sh {START} 3"],
            "env": [f"PATH={programs}"],
            "cwd": "/",
            "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), _CAPABILITIES),
            "oomScoreAdj": 500,
        },
        "mounts": _mounts(spec),
        "linux": {
            "namespaces": [{"type": kind} for kind in ("user", "pid", "network", "ipc", "uts", "mount", "cgroup")],
            "uidMappings": ids,
            "gidMappings": ids,
            "cgroupsPath": f"/hopd/{name}",
            "resources": {
                "memory": memory_limits,
                "cpu": {"quota": spec.cpus * _CPU_PERIOD, "period": _CPU_PERIOD},
                "pids": {"limit": MAX_PROCESSES},
                "devices": [
                    {"allow": False, "access": "rwm"},
                    {"allow": True, "type": "c", "major": 10, "minor": 229, "access": "rw"},  # This is /dev/fuse.
                ],
            },
            "maskedPaths": [*masked_in_proc, "/sys/firmware"],
            "readonlyPaths": [f"/proc/{entry}" for entry in ("bus", "fs", "irq", "sys", "sysrq-trigger")],
            "seccomp": _seccomp(),
        },
    }


def _mounts(spec: BoxSpec) -> list[dict[str, Any]]:
    half_of_memory = f"size={spec.memory_mb // 2}m"
    mounts = [
        _mount("/proc", "proc", "nosuid", "noexec", "nodev"),
        _mount("/sys", "sysfs", "nosuid", "noexec", "nodev", "ro"),
        _mount("/sys/fs/cgroup", "cgroup", "nosuid", "noexec", "nodev", "ro"),
        _mount("/dev", "tmpfs", "nosuid", "mode=755", "size=1m"),
        _mount(
            "/dev/pts", "devpts", "nosuid", "noexec", "newinstance", "ptmxmode=0666", "mode=0620", "gid=5", "max=256"
        ),
        _mount("/dev/shm", "tmpfs", "nosuid", "nodev", "mode=1777", half_of_memory),
        _mount("/run", "tmpfs", "nosuid", "nodev", "mode=755", half_of_memory),
        _mount("/run/lock", "tmpfs", "nosuid", "nodev", "mode=1777", "size=1m"),
        _mount("/run/.handover", "bind", "bind", "ro", source=f"{STAGE}/handover"),
    ]
    if spec.image.tools:
        mounts.append(_mount(TOOLS_MOUNT, "bind", "bind", source=f"{STAGE}/tools"))
    mounts.append(_mount("/dev/fuse", "bind", "bind", source=f"{STAGE}/fuse"))
    return mounts


def _mount(destination: str, kind: str, *options: str, source: str | None = None) -> dict[str, Any]:
    return {"destination": destination, "type": kind, "source": source or kind, "options": options}


def _has_swap_accounting() -> bool:
    """Returns whether this host can limit a container's swap.

    cgroup v1 can be built without swap accounting, and runc then refuses a swap limit.
    """
    is_cgroup_v1 = os.path.isdir("/sys/fs/cgroup/memory")
    return not is_cgroup_v1 or os.path.exists("/sys/fs/cgroup/memory/memory.memsw.limit_in_bytes")


def _seccomp() -> dict[str, Any]:
    def deny(names: tuple[str, ...], error: int, **condition: object) -> dict[str, Any]:
        """Returns a rule that fails these system calls. `condition`, if given, tests their first argument."""
        arguments = [{"index": 0, **condition}] if condition else []
        return {"names": names, "action": "SCMP_ACT_ERRNO", "errnoRet": error, "args": arguments}

    highest_family = max(_SOCKET_FAMILIES)
    denied_families = [family for family in range(highest_family) if family not in _SOCKET_FAMILIES]
    return {
        "defaultAction": "SCMP_ACT_ALLOW",
        "syscalls": [
            deny(_DENIED_SYSCALLS, errno.EPERM),
            deny(_ENOSYS_SYSCALLS, errno.ENOSYS),
            # fallocate could fill the host's disk in an instant. Without it, programs fall back to writing.
            deny(("fallocate",), errno.EOPNOTSUPP),
            *(
                deny(("clone", "unshare"), errno.EPERM, op="SCMP_CMP_MASKED_EQ", value=flag, valueTwo=flag)
                for flag in _NEW_NAMESPACES
            ),
            *(deny(("socket",), errno.EAFNOSUPPORT, op="SCMP_CMP_EQ", value=family) for family in denied_families),
            deny(("socket",), errno.EAFNOSUPPORT, op="SCMP_CMP_GT", value=highest_family),
        ],
    }
