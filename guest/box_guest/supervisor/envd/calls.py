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
    """The failure of a call. `code` is one of Connect RPC's error codes, or "no_space"."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code

    @classmethod
    def of(cls, error: OSError) -> "CallError":
        code = _CODES.get(error.errno or 0, "internal")
        message = ": ".join(part for part in (error.filename, error.strerror) if part)
        return cls(code, message)


@dataclass
class Call:
    stream: Stream
    user_name: str
    """The user that the call acts for. If it is empty, the sandbox's default user is meant."""
    env: dict[str, str]
    timeout: float | None

    @property
    def user(self) -> pwd.struct_passwd:
        try:
            return image.account(self.user_name or sandbox.USER)
        except KeyError:
            raise CallError("unauthenticated", f"invalid username: {self.user_name!r}") from None

    def path(self, requested: str) -> str:
        """Returns the absolute form of a path. A relative path, or one under `~`, starts from the user's home."""
        home = self.user.pw_dir
        if f"{requested}/".startswith("~/"):
            requested = requested[2:]
        return os.path.normpath(os.path.join(home, requested))

    async def request(self) -> Message:
        """Reads the call's request message from the stream."""
        message = await self.stream.receive()
        if message is None:
            raise CallError("invalid_argument", "the request has no message")
        return message
