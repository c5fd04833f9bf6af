"""How much of the host's memory boxes may still take. A VM's RAM can be swapped, but not paged to its own files."""

import re
from pathlib import Path

RESERVE = 256 << 20
"""The bytes of memory that are left for the daemon, and for suspending a box."""


def spare_memory() -> int:
    """Returns the available memory and swap in bytes, less the reserve. It is negative once the reserve is in use."""
    meminfo = Path("/proc/meminfo").read_text()
    kibibytes = re.findall(r"^(?:MemAvailable|SwapFree): +(\d+)", meminfo, re.MULTILINE)
    return sum(map(int, kibibytes)) * 1024 - RESERVE
