"""Joins the packs of several saves into the one pack that a fetch is sent. No object is parsed or inflated for that."""

import hashlib
from itertools import pairwise

_HEADER = 12
_SIGNATURE_AND_VERSION = b"PACK\0\0\0\2"


class JoinedPack:
    """A git pack that is being put together from others.

    Git refuses a pack that has an object twice, so each pack's index is used to pick out the objects that are new.
    """

    def __init__(self, object_format: str) -> None:
        self._hash = hashlib.new(object_format, usedforsecurity=False)
        self._pieces: list[bytes] = []
        self._count = 0
        self._ids: set[bytes] = set()

    def has(self, oid: str) -> bool:
        return bytes.fromhex(oid) in self._ids

    def add(self, pack: memoryview, index: memoryview) -> None:
        """Adds the pack's new objects. A pack that release d02121c saved has no index, and is taken whole.

        Each row of the index is an object's id, followed by its offset in the pack, in 4 bytes.
        """
        id_size = self._hash.digest_size
        end = len(pack) - id_size
        if not index:
            self._pieces.append(bytes(pack[_HEADER:end]))
            self._count += int.from_bytes(pack[8:_HEADER])
            return
        row_size = id_size + 4
        rows = [bytes(index[offset : offset + row_size]) for offset in range(0, len(index), row_size)]
        # The objects are sorted by offset, so that no index can make more bytes of a pack than the pack has.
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
