"""Encrypts secrets. Each is bound to its owner, workspace and name, so a row moved to another place will not open."""

import json
import os
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from hopd.errors import HopdError
from hopd.files import write_atomically

_FORMAT = b"\x01"
_KEY_SIZE = 32
_NONCE_SIZE = 12

Place = tuple[int, str, str]


class Sealer:
    def __init__(self, key_file: Path, *, create: bool) -> None:
        """`create` must be false once anything is sealed: a new key would hide that the old one is lost."""
        self._hint = f"put back the {key_file} that the secrets were stored with"
        if not key_file.exists():
            if not create:
                raise HopdError("the sealing key is missing", self._hint)
            write_atomically(key_file, os.urandom(_KEY_SIZE), replace=False)
        key = key_file.read_bytes()
        if len(key) != _KEY_SIZE:
            raise HopdError("the sealing key is damaged", self._hint)
        self._cipher = AESGCM(key)

    def seal(self, value: bytes, place: Place) -> bytes:
        nonce = os.urandom(_NONCE_SIZE)
        return _FORMAT + nonce + self._cipher.encrypt(nonce, value, json.dumps(place).encode())

    def open(self, sealed: bytes, place: Place) -> bytes:
        nonce, body = sealed[1 : 1 + _NONCE_SIZE], sealed[1 + _NONCE_SIZE :]
        try:
            return self._cipher.decrypt(nonce, body, json.dumps(place).encode())
        except (InvalidTag, ValueError):
            raise HopdError(f"the sealing key does not open the secret {place[2]}", self._hint) from None
