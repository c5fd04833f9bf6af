"""One call to envd: who it is for, and how it fails."""

import errno
import os
import pwd
from dataclasses import dataclass

from box_guest.protocol.streams import Message, Stream
from box_guest.supervisor import image
from box_guest.supervisor.envd import sandbox

_CODES = {
    errno.ENOENT: "not_found",
    errno.EEXIST: "already_exists",
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), "permission_denied"),
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), "no_space"),
    **dict.fromkeys(
        (errno.EINVAL, errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP, errno.E2BIG, errno.ENOTEMPTY),
        "invalid_argument",
    ),
}


class CallError(Exception):
    """`code` is one of Connect RPC's, or "no_space"."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code

    @classmethod
    def of(cls, error: OSError) -> "CallError":
        return cls(_CODES.get(error.errno or 0, "internal"), ": ".join(filter(None, (error.filename, error.strerror))))


@dataclass
class Call:
    stream: Stream
    user_name: str
    """Empty for the default one."""
    env: dict[str, str]
    timeout: float | None

    @property
    def user(self) -> pwd.struct_passwd:
        try:
            return image.account(self.user_name or sandbox.USER)
        except KeyError:
            raise CallError("unauthenticated", f"invalid username: {self.user_name!r}") from None

    def path(self, given: str) -> str:
        """A relative one is from the user's home."""
        return os.path.normpath(os.path.join(self.user.pw_dir, given[2:] if f"{given}/"[:2] == "~/" else given))

    async def request(self) -> Message:
        if (message := await self.stream.receive()) is None:
            raise CallError("invalid_argument", "the request has no message")
        return message
