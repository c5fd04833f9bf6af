"""Joins the packs of several saves into the one pack that a fetch is sent. No object is parsed or inflated for that."""

import hashlib
from itertools import pairwise

_HEADER = 12
_SIGNATURE_AND_VERSION = b"PACK\0\0\0\2"


class JoinedPack:
    """Git refuses a pack that has an object twice, so each pack's index says which of its objects are new."""

    def __init__(self, object_format: str) -> None:
        self._hash = hashlib.new(object_format, usedforsecurity=False)
        self._pieces: list[bytes] = []
        self._count = 0
        self._ids: set[bytes] = set()

    def has(self, oid: str) -> bool:
        return bytes.fromhex(oid) in self._ids

    def add(self, pack: memoryview, index: memoryview) -> None:
        """A pack that release d02121c saved has no index, and is taken whole."""
        id_size = self._hash.digest_size
        end = len(pack) - id_size
        if not index:
            self._pieces.append(bytes(pack[_HEADER:end]))
            self._count += int.from_bytes(pack[8:_HEADER])
            return
        rows = [bytes(index[at : at + id_size + 4]) for at in range(0, len(index), id_size + 4)]
        # Sorted, so that no index can make more bytes of a pack than it has.
        objects = sorted((int.from_bytes(row[id_size:]), row[:id_size]) for row in rows)
        for (start, oid), (stop, _) in pairwise([*objects, (end, b"")]):
            if oid not in self._ids:
                self._ids.add(oid)
                self._pieces.append(bytes(pack[start:stop]))
                self._count += 1

    def finish(self) -> bytes:
        body = b"".join([_SIGNATURE_AND_VERSION, (self._count % (1 << 32)).to_bytes(4), *self._pieces])
        self._hash.update(body)
        return body + self._hash.digest()
