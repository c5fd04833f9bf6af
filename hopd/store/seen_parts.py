"""The digests of the parts of conversations that a box's traces already have, end to end in one file."""

from contextlib import suppress
from pathlib import Path

DIGEST_SIZE = 8
_MOST = 40_000
"""Far more than fit a model's context. Past it the older half is forgotten, which can only repeat a part."""


def read_seen(path: Path) -> set[bytes]:
    data = b""
    with suppress(FileNotFoundError):
        data = path.read_bytes()
    return {data[at : at + DIGEST_SIZE] for at in range(0, len(data), DIGEST_SIZE)}


def add_seen(path: Path, digests: list[bytes]) -> None:
    with open(path, "ab") as file:
        file.truncate(file.tell() // DIGEST_SIZE * DIGEST_SIZE)  # A full disk may have cut the last one short.
        file.write(b"".join(digests))
        is_full = file.tell() > _MOST * DIGEST_SIZE
    if is_full:
        path.write_bytes(path.read_bytes()[-_MOST // 2 * DIGEST_SIZE :])
