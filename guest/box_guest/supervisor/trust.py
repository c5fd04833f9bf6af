"""Adds the daemon's certificate authorities to those that the box trusts."""

import os

from box_guest import EXTRA_AUTHORITIES, SYSTEM_AUTHORITIES
from box_guest.supervisor.files import read_text, replace_text


def install_authorities(certificates: str) -> None:
    """Edits the bundle itself, since update-ca-certificates takes many seconds under emulation."""
    before = read_text(EXTRA_AUTHORITIES)
    if before != certificates:
        bundle = read_text(SYSTEM_AUTHORITIES).replace(before, "").replace(certificates, "")
        replace_text(SYSTEM_AUTHORITIES, bundle + certificates)
        os.makedirs(os.path.dirname(EXTRA_AUTHORITIES), exist_ok=True)
        replace_text(EXTRA_AUTHORITIES, certificates)
