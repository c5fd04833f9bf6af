"""Reads public keys as people save them."""

import re
from dataclasses import dataclass

import asyncssh

from box_guest.protocol.text import decode
from hopd.api.people import MAX_KEY_FILE
from hopd.core.errors import UsageError

_BLOCK = re.compile(r"---- BEGIN SSH2 PUBLIC KEY ----.*?---- END SSH2 PUBLIC KEY ----", re.DOTALL)


@dataclass(frozen=True)
class PublicKey:
    fingerprint: str
    text: str


def read_public_keys(data: bytes) -> list[PublicKey]:
    """Returns the distinct keys in a file, which may mix OpenSSH's one-line format with the blocks of RFC 4716."""
    if len(data) > MAX_KEY_FILE:
        raise UsageError("that is too large for a file of public keys", "give a file such as ~/.ssh/id_ed25519.pub")
    text = decode(data)
    text = "\n".join(" ".join(line.split()) for line in text.splitlines())
    if "PRIVATE KEY" in text or "PuTTY-User-Key-File" in text:
        raise UsageError("that is a private key, which must stay with its owner", "give the .pub file instead")
    lines = [line for line in _BLOCK.sub("", text).split("\n") if line and not line.startswith("#")]
    entries = [*_BLOCK.findall(text), *lines]
    keys = {key.fingerprint: key for key in map(_read_one, entries)}
    if not keys:
        raise UsageError("there is no public key in the input", "give a file such as ~/.ssh/id_ed25519.pub")
    return list(keys.values())


def _read_one(entry: str) -> PublicKey:
    try:
        key = asyncssh.import_public_key(entry.encode() + b"\n")
    except (ValueError, OverflowError):
        raise UsageError(
            f"the line that starts {entry[:16]!r} is not a public key",
            "each key takes one line that starts with its type, such as ssh-ed25519, with no options before it",
        ) from None
    return PublicKey(key.get_fingerprint(), key.export_public_key().decode(errors="replace").strip())
