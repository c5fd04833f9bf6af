"""Adds the daemon's certificate authorities to those that the box trusts."""

import binascii
import os
import struct

from box_guest.protocol import EXTRA_AUTHORITIES, JAVA_AUTHORITIES, SYSTEM_AUTHORITIES
from box_guest.supervisor.files import read_text, replace_text

_TRUSTED_ENTRY = 2


def install_authorities(certificates: str) -> None:
    """Edits the bundle itself, since update-ca-certificates takes many seconds under emulation."""
    before = read_text(EXTRA_AUTHORITIES)
    if before != certificates:
        bundle = read_text(SYSTEM_AUTHORITIES).replace(before, "").replace(certificates, "")
        replace_text(SYSTEM_AUTHORITIES, bundle + certificates)
        os.makedirs(os.path.dirname(EXTRA_AUTHORITIES), exist_ok=True)
        replace_text(EXTRA_AUTHORITIES, certificates)
    if before != certificates or not os.path.exists(JAVA_AUTHORITIES):
        with open(JAVA_AUTHORITIES, "wb") as file:
            file.write(_java_keystore(read_text(SYSTEM_AUTHORITIES)))


def _java_keystore(bundle: str) -> bytes:
    """In the JKS format. Its closing digest is checked only by a reader that is given a password."""
    found = [binascii.a2b_base64(it.partition("-")[0].encode()) for it in bundle.split("BEGIN CERTIFICATE-----")[1:]]
    entries = (
        struct.pack("!IH8sQH5sI", _TRUSTED_ENTRY, 8, b"%08d" % number, 0, 5, b"X.509", len(der)) + der
        for number, der in enumerate(found)
    )
    return struct.pack("!III", 0xFEEDFEED, 2, len(found)) + b"".join(entries) + bytes(20)
