"""Makes the tars of a save."""

import os


class _Members:
    """A file object that compresses each write as a separate gzip member.

    What has not changed then has the same bytes in the next save.
    """

    def __init__(self) -> None:
        self.pieces: list[bytes] = []
        self._position = 0

    def write(self, data: bytes) -> int:
        import gzip

        self.pieces.append(gzip.compress(data, 1, mtime=0))
        self._position += len(data)
        return len(data)

    def tell(self) -> int:
        return self._position


def make_tar(folder: str, paths: list[str]) -> bytes:
    """Returns a .tar.gz of the paths, which are relative to `folder`, or no bytes at all if there are no paths."""
    if not paths:
        return b""
    import tarfile  # This is imported only when needed, since an import takes long under emulation.

    members = _Members()
    with tarfile.TarFile(fileobj=members, mode="w", copybufsize=1 << 16) as archive:  # type: ignore[arg-type]
        for path in sorted(paths):
            archive.add(os.path.join(folder, path), path)
    return b"".join(members.pieces)
