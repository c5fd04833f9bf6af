"""How much of the host's memory boxes may still take. A VM's RAM can be swapped, but not paged to its own files."""

import re
from pathlib import Path

RESERVE = 256 << 20
"""Left for the daemon, and for suspending a box."""


def spare_memory() -> int:
    """Available memory and swap in bytes, less the reserve. It is negative once the reserve is in use."""
    kibibytes = re.findall(r"^(?:MemAvailable|SwapFree): +(\d+)", Path("/proc/meminfo").read_text(), re.MULTILINE)
    return sum(map(int, kibibytes)) * 1024 - RESERVE
