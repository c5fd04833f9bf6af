"""Remembers which parts of conversations a box's traces already have. Their digests lie end to end in one file."""

from contextlib import suppress
from pathlib import Path

DIGEST_SIZE = 8
_MOST_DIGESTS = 40_000
"""The most digests that are kept, which is far more parts than fit in a model's context.

Past this limit the older half is forgotten. At worst, a trace then repeats a part.
"""


def read_seen(path: Path) -> set[bytes]:
    data = b""
    with suppress(FileNotFoundError):
        data = path.read_bytes()
    return {data[start : start + DIGEST_SIZE] for start in range(0, len(data), DIGEST_SIZE)}


def add_seen(path: Path, digests: list[bytes]) -> None:
    with open(path, "ab") as file:
        file.truncate(file.tell() // DIGEST_SIZE * DIGEST_SIZE)  # A full disk may have cut the last digest short.
        file.write(b"".join(digests))
        is_full = file.tell() > _MOST_DIGESTS * DIGEST_SIZE
    if is_full:
        path.write_bytes(path.read_bytes()[-_MOST_DIGESTS // 2 * DIGEST_SIZE :])
