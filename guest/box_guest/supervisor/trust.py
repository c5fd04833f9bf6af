"""Adds the daemon's certificate authorities to those that the box trusts."""

import binascii
import os
import struct

from box_guest.protocol import EXTRA_AUTHORITIES, JAVA_AUTHORITIES, SYSTEM_AUTHORITIES
from box_guest.supervisor.files import read_text, replace_text

_TRUSTED_ENTRY = 2


def install_authorities(certificates: str) -> None:
    """Makes the box trust `certificates`, in place of those that the last call installed.

    This edits the system's bundle directly, since update-ca-certificates takes many seconds under emulation.
    """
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
    """Converts a bundle of PEM certificates to a keystore in Java's JKS format.

    The closing digest is left as zeros, because only a reader that is given a password checks it.
    """
    entries = []
    for number, block in enumerate(bundle.split("BEGIN CERTIFICATE-----")[1:]):
        encoded = block.partition("-")[0]
        der = binascii.a2b_base64(encoded.encode())
        alias = b"%08d" % number
        entries.append(struct.pack("!IH8sQH5sI", _TRUSTED_ENTRY, 8, alias, 0, 5, b"X.509", len(der)) + der)
    return struct.pack("!III", 0xFEEDFEED, 2, len(entries)) + b"".join(entries) + bytes(20)
