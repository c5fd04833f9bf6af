"""Sets up the box's routes and packet rules, which lead every outgoing connection to the supervisor.

A box has no network card. Its default route leads to `lo`, where a rule redirects TCP to `network.py`, which has the
daemon make the real connection. That would accept even a connection to a closed port. So in a VM, another rule first
diverts each SYN to `held_syns.py`, which holds it until the daemon knows whether to accept or refuse.
"""

import ctypes
import socket
import subprocess
from contextlib import suppress

from box_guest.supervisor.files import read_text, replace_text

OWN_ADDRESS = "198.18.0.1"
"""The box's own address. Like the fake addresses of `network.py`, it is in a range that no real host has."""
RESOLVER = "127.0.0.53"
"""The address at which `network.py` answers DNS queries."""
REDIRECT_PORT = 7412
"""The port at which `network.py` accepts the redirected connections."""
HELD_PROTOCOL = 253
"""The IP protocol number that takes a held SYN to the raw socket of `held_syns.py`. It is reserved for experiments."""
RELEASED_TTL = 77
"""The TTL that marks a SYN which `held_syns.py` has released, so that it is not held again."""

_ROUTES = f"link set lo up\naddress add {OWN_ADDRESS}/32 dev lo\nroute add default dev lo src {OWN_ADDRESS}\n"
# This matches a packet that took the default route, which is the only one through `lo`, and is not for the box itself.
# Any other route leads to a network inside the box, such as Docker's.
_LEAVES_THE_BOX = f'oifname "lo" ip daddr != 127.0.0.0/8 ip daddr != {OWN_ADDRESS} ip saddr != 127.0.0.0/8'
_RULES = f"""
table ip hopd {{
    chain outward {{
        type nat hook output priority -100
        {_LEAVES_THE_BOX} meta l4proto tcp redirect to :{REDIRECT_PORT}
    }}
    # Traffic other than TCP would loop back and seem to be answered. Dropping it makes it fail at once.
    chain nowhere {{
        type filter hook output priority 0
        {_LEAVES_THE_BOX} meta l4proto != tcp drop
    }}
}}
"""
# This readdresses a new SYN to the box itself, under HELD_PROTOCOL, so that the raw socket gets it and TCP does not.
# The real destination is kept in the source field. Priority -300 runs this before connection tracking and the redirect.
_HOLD_SYNS = f"""
table ip hopd {{
    chain hold {{
        type route hook output priority -300
        {_LEAVES_THE_BOX} ip saddr {OWN_ADDRESS} tcp flags & (syn | ack) == syn ip ttl != {RELEASED_TTL} \\
            ip saddr set ip daddr ip daddr set {OWN_ADDRESS} ip protocol set {HELD_PROTOCOL}
    }}
}}
"""
# These are Linux's CAP_NET_ADMIN, PR_CAPBSET_DROP and _LINUX_CAPABILITY_VERSION_3.
_NET_ADMIN = 12
_PR_CAPBSET_DROP = 24
_CAPABILITY_VERSION = 0x20080522


def set_up(is_container: bool) -> socket.socket | None:
    """Installs the routes and rules, and returns the socket at which held SYNs arrive.

    In a container it returns None, because Linux lets no container rewrite packets.
    """
    subprocess.run(["ip", "-batch", "-"], input=_ROUTES.encode())
    rules = _RULES if is_container else _RULES + _HOLD_SYNS
    subprocess.run(["nft", "-f", "-"], input=rules.encode())
    with suppress(OSError):
        if not read_text("/etc/resolv.conf"):
            replace_text("/etc/resolv.conf", f"nameserver {RESOLVER}\n")
    if is_container:
        _drop_net_admin()
        return None
    return socket.socket(socket.AF_INET, socket.SOCK_RAW, HELD_PROTOCOL)


def _drop_net_admin() -> None:
    """Drops CAP_NET_ADMIN for good. The routes and rules needed it, but it exposes much of the host's kernel.

    Call this before any thread is started, because each thread has capabilities of its own.
    """
    libc = ctypes.CDLL(None)
    header = (ctypes.c_uint * 2)(_CAPABILITY_VERSION, 0)
    sets = (ctypes.c_uint * 6)()
    has_failed = libc.prctl(_PR_CAPBSET_DROP, _NET_ADMIN, 0, 0, 0) or libc.capget(header, sets)
    # The first three words are the low halves of the effective, permitted and inheritable sets.
    for index in range(3):
        sets[index] &= ~(1 << _NET_ADMIN)
    if has_failed or libc.capset(header, sets):
        raise PermissionError("CAP_NET_ADMIN could not be dropped")
