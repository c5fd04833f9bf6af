"""Makes and reads the tars in which files go to and from a box's home."""

import tarfile
import time
import zlib
from io import BytesIO

from hopd.core.errors import HopdError

_MOST_UNPACKED = 256 * 1024 * 1024
_MOST_MEMBERS = 20_000


def tar_of_one(path: str, content: bytes) -> bytes:
    packed = BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=1) as archive:
        member = tarfile.TarInfo(path)
        member.size, member.mode, member.mtime = len(content), 0o600, int(time.time())
        archive.addfile(member, BytesIO(content))
    return packed.getvalue()


def session_in(tar: bytes, conversation: str) -> tuple[str, bytes] | None:
    """Returns the path and the content of a conversation's own file, if the tar, which a box made, has one."""
    if not tar:
        return None
    try:
        with tarfile.open(fileobj=BytesIO(tar), mode="r:gz") as archive:
            for count, member in enumerate(archive):
                if count > _MOST_MEMBERS or member.offset_data + member.size > _MOST_UNPACKED:
                    raise HopdError(f"the conversation's files are over the limit of {_MOST_UNPACKED >> 20} MiB")
                is_wanted = member.isfile() and not member.issparse() and member.name.endswith(f"{conversation}.jsonl")
                if is_wanted and (file := archive.extractfile(member)):
                    return member.name, file.read()
    except (tarfile.TarError, zlib.error, OSError, EOFError):
        raise HopdError("the conversation's files are damaged") from None
    return None
