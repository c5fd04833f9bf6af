"""Encrypts secrets. Each is bound to its owner, workspace and name, so a row moved to another place will not open."""

import hmac
import json
import os
from contextlib import suppress
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from hopd.core.errors import HopdError
from hopd.system.files import write_atomically

_FORMAT = b"\x01"
_KEY_SIZE = 32
_NONCE_SIZE = 12

Place = tuple[int, str, str]
"""What a sealed value is bound to: a user's id and two names. For a secret, they are its workspace and its name."""


def successor_of(key_file: Path) -> Path:
    """Returns the path at which the new key waits during a rotation."""
    return key_file.with_name(f"{key_file.name}.new")


def webhook_place(user_id: int) -> Place:
    return user_id, "", "the webhook"


def home_place(user_id: int, workspace: str) -> Place:
    return user_id, workspace, "home files"


def file_place(user_id: int, box_id: str, path: Path) -> Place:
    """Returns the place of a file of a box's saves."""
    return user_id, box_id, path.stem


def schedule_place(user_id: int, name: str) -> Place:
    return user_id, name, "schedule"


def project_place(user_id: int, name: str) -> Place:
    return user_id, name, "project"


def text_place(user_id: int, box_id: str) -> Place:
    """Returns the place of a box's unmasked text: a task, check, turn, option, answer or result."""
    return user_id, box_id, "text"


class Sealer:
    def __init__(self, key_file: Path, *, create: bool) -> None:
        """Loads the key. With `create`, makes one if there is none.

        `create` must be false once anything is sealed, because a new key would hide that the old one is lost.
        """
        self._hint = f"put back the {key_file} that the secrets were stored with; if it is lost: hopd rotate-key --lost"
        if not key_file.exists():
            if not create:
                raise HopdError("the sealing key is missing", self._hint)
            write_atomically(key_file, os.urandom(_KEY_SIZE), replace=False)
        key = key_file.read_bytes()
        if len(key) != _KEY_SIZE:
            raise HopdError("the sealing key is damaged", self._hint)
        self._ciphers = [AESGCM(key)]
        self._signing_key = hmac.digest(key, b"signing", "sha256")
        # During a rotation there are two keys, and a value may be under either. The new one comes first, and seals.
        successor = successor_of(key_file)
        if successor.exists():
            self._ciphers.insert(0, Sealer(successor, create=False)._ciphers[0])

    def sign(self, text: str) -> str:
        """Returns a value that only this daemon can work out from the text. It changes when the key is rotated."""
        return hmac.digest(self._signing_key, text.encode(), "sha256").hex()

    def seal(self, value: bytes, place: Place) -> bytes:
        nonce = os.urandom(_NONCE_SIZE)
        return _FORMAT + nonce + self._ciphers[0].encrypt(nonce, value, json.dumps(place).encode())

    def open(self, sealed: bytes, place: Place) -> bytes:
        nonce = sealed[1 : 1 + _NONCE_SIZE]
        body = sealed[1 + _NONCE_SIZE :]
        for cipher in self._ciphers:
            with suppress(InvalidTag, ValueError):
                return cipher.decrypt(nonce, body, json.dumps(place).encode())
        raise HopdError(f"the sealing key does not open the secret {place[2]}", self._hint)
