"""Counts the processes that the kernel has killed for want of memory."""

from box_guest.supervisor.files import read_text

# A container has the first file under cgroup v2, and the second under v1. /proc/vmstat comes last, because in a
# container it counts the whole host's kills.
_COUNTERS = ("/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control", "/proc/vmstat")


def oom_kills() -> int:
    for path in _COUNTERS:
        for line in read_text(path).splitlines():
            if line.startswith("oom_kill "):
                return int(line.split()[1])
    return 0
