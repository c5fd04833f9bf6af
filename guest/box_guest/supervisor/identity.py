"""Sets the box's clock, entropy and host name, since restored memory may be old or come from another box."""

import fcntl
import socket
import time
from contextlib import suppress

from box_guest.programs import HAS_TOOLS
from box_guest.protocol import BOX_GUEST_FOLDER
from box_guest.protocol.requests import Identity
from box_guest.supervisor.files import read_text, replace_text
from box_guest.supervisor.trust import install_authorities

GIT_IDENTITY = f"{BOX_GUEST_FOLDER}/gitconfig"
# Debian's package of git-lfs configures this filter, but the copy on the tools disk is not installed as a package.
_LFS_FILTER = """[filter "lfs"]
clean = git-lfs clean -- %f
smudge = git-lfs smudge -- %f
process = git-lfs filter-process
required = true
"""
_HOSTS_MARK = "# set by hopd"
_RNDRESEEDCRNG = 0x5207
_MAX_DELIVERY_DELAY = 5


def set_clock(sent_at: float) -> None:
    """Sets the clock to the time at which the daemon sent its message, unless delivery explains the difference."""
    if not sent_at <= time.time() <= sent_at + _MAX_DELIVERY_DELAY:
        with suppress(PermissionError):  # A container has the host's clock.
            time.clock_settime(time.CLOCK_REALTIME, sent_at)


def reseed(entropy: bytes) -> None:
    """Adds entropy to the kernel's pool, and makes the kernel reseed its generator.

    Writing alone is not enough: until the kernel reseeds, copies of one memory give the same random bytes.
    """
    # A container is refused, since it shares the host's pool.
    with suppress(PermissionError), open("/dev/urandom", "wb", buffering=0) as pool:
        pool.write(entropy)
        fcntl.ioctl(pool, _RNDRESEEDCRNG)


def apply_identity(request: Identity) -> None:
    """Sets the box's host name, git identity, certificate authorities and machine id from the daemon's introduction."""
    name = request["hostname"]
    owner = request["owner"]
    socket.sethostname(name)
    git_config = f"[user]\nname = {owner}\nemail = {owner}@{name}.hopd.invalid\n[init]\ndefaultBranch = main\n"
    if HAS_TOOLS:
        git_config += _LFS_FILTER
    with suppress(OSError, ValueError):  # Ignore a full disk, so that the owner can still log in.
        replace_text(GIT_IDENTITY, git_config)
        install_authorities(request["authorities"])
        if read_text("/etc/machine-id").strip() != request["machine_id"]:
            hosts = [line for line in read_text("/etc/hosts").splitlines() if not line.endswith(_HOSTS_MARK)]
            replace_text("/etc/hosts", "\n".join([*hosts, f"127.0.1.1 {name} {_HOSTS_MARK}", ""]))
            replace_text("/etc/hostname", f"{name}\n")
            replace_text("/etc/machine-id", f"{request['machine_id']}\n")
