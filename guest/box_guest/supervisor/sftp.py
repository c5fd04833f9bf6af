"""Keeps one SFTP session going across many servers. It does no I/O.

Each link brings a new sftp-server, which knows none of the old one's handles. sshfs would answer that with I/O errors
on every open file. So sshfs is given handles of our own, and this module remembers how to open each one again.
"""

import itertools
import struct
from collections.abc import Generator, Iterator
from dataclasses import dataclass

INIT, VERSION, OPEN, CLOSE, READ, WRITE, LSTAT, FSTAT, SETSTAT, FSETSTAT, OPENDIR, READDIR = range(1, 13)
REMOVE, MKDIR, RMDIR, RENAME, SYMLINK = 13, 14, 15, 18, 20
STATUS, HANDLE, NAME, ATTRS, EXTENDED = 101, 102, 104, 105, 200
_OK, _NO_SUCH_FILE, _FAILURE = 0, 2, 4
_APPEND, _CREATE, _TRUNCATE, _EXCLUSIVE = 0x04, 0x08, 0x10, 0x20
_HAS_SIZE, _HAS_OWNER, _HAS_MODE = 1, 2, 4
_POSIX_RENAME, _FSYNC, _HARDLINK = b"posix-rename@openssh.com", b"fsync@openssh.com", b"hardlink@openssh.com"
_EXTENSIONS = {_POSIX_RENAME: b"1", b"statvfs@openssh.com": b"2", _HARDLINK: b"1", _FSYNC: b"1"}
_LSETSTAT = b"lsetstat@openssh.com"
_HIDDEN = b"/.fuse_hidden"
"""The start of the name that FUSE gives a file, within the same folder, when the file is deleted while it is open."""
_OWN_REQUEST = 1 << 31
"""The bit that is set in the numbers of requests that sshfs did not make."""
_ON_A_HANDLE = frozenset((CLOSE, READ, WRITE, FSTAT, FSETSTAT, READDIR))
# The status that each request returns if it is repeated after it has succeeded.
_ALREADY_DONE: dict[int | bytes, int] = {
    **dict.fromkeys((REMOVE, RMDIR, RENAME, _POSIX_RENAME), _NO_SUCH_FILE),
    **dict.fromkeys((MKDIR, SYMLINK, _HARDLINK), _FAILURE),
}
HELLO = bytes([INIT]) + (3).to_bytes(4)


def string(data: bytes) -> bytes:
    """Encodes an SFTP string. A whole packet is framed in the same way."""
    return len(data).to_bytes(4) + data


def _split(data: bytes) -> tuple[bytes, bytes]:
    """Returns the SFTP string that `data` starts with, and the bytes after it."""
    end = 4 + int.from_bytes(data[:4])
    return data[4:end], data[end:]


def _status(number: bytes, code: int) -> bytes:
    return bytes([STATUS]) + number + code.to_bytes(4) + string(b"") + string(b"")


def _at_the_top_if_hidden(path: bytes) -> bytes:
    """Moves the path of a file that FUSE has hidden to the top of /wrk. Any other path is returned as it is.

    If the deleted file stayed in its own folder, that folder could not be removed.
    """
    name = path[path.rfind(b"/") :]
    return b"/wrk" + name if name.startswith(_HIDDEN) else path


def _without_owner(attributes: bytes) -> bytes:
    """Removes the owner and group from file attributes.

    All of /wrk belongs to one user, so a chown succeeds and does nothing.
    """
    flags = int.from_bytes(attributes[:4])
    if not flags & _HAS_OWNER:
        return attributes
    # The owner follows the four bytes of flags, and the eight of the size if there is one.
    owner_start = 12 if flags & _HAS_SIZE else 4
    return (flags & ~_HAS_OWNER).to_bytes(4) + attributes[4:owner_start] + attributes[owner_start + 8 :]


@dataclass
class _OpenFile:
    path: bytes
    flags: int | None
    """The flags that the file was opened with, or None for a folder."""
    server_handle: bytes | None
    """The current server's handle, or None if the file could not be reopened."""
    batches_listed: int = 0
    """How many batches of a folder's names sshfs has read. That many are skipped when the folder is reopened."""
    size_at_reopening: int = 0

    @property
    def appends(self) -> bool:
        return self.flags is not None and bool(self.flags & _APPEND)


@dataclass
class _Request:
    kind: int | bytes
    """The packet type, or the name of an extension."""
    head: bytes
    """The bytes before the subject: the packet type, the request's number, and the name of any extension."""
    subject: bytes
    """A path, or one of our handles."""
    rest: bytes
    send_count: int = 0
    owned_by_original: bool = False
    """Whether the request is a change made before this box was forked, which the original box carries out."""


class Session:
    """The state of sshfs's SFTP session. Packets are passed in and out without their length prefix."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._opened: dict[bytes, _OpenFile] = {}
        self._hidden_by_original: set[bytes] = set()
        self.own_requests: list[bytes] = []
        """The numbers of new requests that sshfs did not make. It ignores their replies."""
        self.pending: dict[bytes, _Request] = {}
        """The requests that have not been answered, by number."""

    @staticmethod
    def greeting() -> bytes:
        """Returns the VERSION reply. It is made locally, so that the drive can be mounted before there is a link."""
        offers = b"".join(string(name) + string(version) for name, version in _EXTENSIONS.items())
        return bytes([VERSION]) + (3).to_bytes(4) + offers

    def accept(self, packet: bytes) -> bytes:
        """Takes a request from sshfs, and returns its number."""
        kind: int | bytes = packet[0]
        number = packet[1:5]
        head, body = packet[:5], packet[5:]
        if kind == EXTENDED:
            kind, body = _split(body)
            head += string(kind)
        subject, rest = _split(body)
        subject = _at_the_top_if_hidden(subject)
        if kind in (RENAME, _POSIX_RENAME):
            new_path, _ = _split(rest)
            rest = string(_at_the_top_if_hidden(new_path))
        if kind == SETSTAT and not int.from_bytes(rest[:4]) & (_HAS_SIZE | _HAS_MODE):
            # The kernel has already followed any symlink, so a path that names one means the symlink itself.
            head = bytes([EXTENDED]) + number + string(_LSETSTAT)
        if kind in (SETSTAT, FSETSTAT):
            rest = _without_owner(rest)
        self.pending[number] = _Request(kind, head, subject, rest)
        return number

    def mark_as_fork(self) -> None:
        """Leaves the pending changes to the original box, when this box is a fork.

        A fork shares the drive with the original, so it must not repeat those changes.
        """
        for request in self.pending.values():
            request.owned_by_original = request.kind in (WRITE, SETSTAT, FSETSTAT, *_ALREADY_DONE)
        # These are deleted files that the original still has open.
        self._hidden_by_original |= {opened.path for opened in self._opened.values() if _HIDDEN in opened.path}

    def send(self, number: bytes) -> tuple[bytes | None, bytes | None]:
        """Prepares a pending request for the current server.

        Returns (packet for the server, None), or (None, reply for sshfs) if the server need not be asked.
        """
        request = self.pending[number]
        if request.owned_by_original or (request.kind == REMOVE and request.subject in self._hidden_by_original):
            return None, self.reply(_status(number, _OK))
        request.send_count += 1
        subject: bytes | None = request.subject
        if request.kind in _ON_A_HANDLE or request.kind == _FSYNC:
            opened = self._opened.get(request.subject)
            subject = opened.server_handle if opened else None
            if opened and request.send_count > 1 and self._already_appended(request, opened):
                return None, self.reply(_status(number, _OK))
        if subject is None:
            code = _OK if request.kind == CLOSE else _NO_SUCH_FILE
            return None, self.reply(_status(number, code))
        return request.head + string(subject) + request.rest, None

    @staticmethod
    def _already_appended(request: _Request, opened: _OpenFile) -> bool:
        """Returns whether the request is an append that an earlier server has already carried out.

        The server ignores an append's offset, so sending one twice would write it twice.
        """
        if request.kind != WRITE or not opened.appends:
            return False
        offset, length = struct.unpack_from("!QI", request.rest)
        return bool(opened.size_at_reopening >= offset + length)

    def reply(self, packet: bytes) -> bytes:
        """Takes the server's reply, and returns the one for sshfs."""
        number = packet[1:5]
        request = self.pending.pop(number)
        code = int.from_bytes(packet[5:9]) if packet[0] == STATUS else None
        if request.send_count > 1 and code is not None and code == _ALREADY_DONE.get(request.kind):
            code = _OK
            packet = _status(number, _OK)
        if packet[0] == HANDLE:
            own_handle = next(self._numbers).to_bytes(8)
            server_handle, _ = _split(packet[5:])
            flags = int.from_bytes(request.rest[:4]) if request.kind == OPEN else None
            self._opened[own_handle] = _OpenFile(request.subject, flags, server_handle)
            return packet[:5] + string(own_handle)
        if request.kind == CLOSE:
            self._remove_if_hidden(self._opened.pop(request.subject, None))
        elif request.kind == READDIR and packet[0] == NAME and request.subject in self._opened:
            self._opened[request.subject].batches_listed += 1
        elif request.kind in (RENAME, _POSIX_RENAME) and code == _OK:
            # Update the paths of open files. FUSE deletes an open file by renaming it first, so that is covered too.
            old = request.subject
            new, _ = _split(request.rest)
            for opened in self._opened.values():
                if opened.path == old or opened.path.startswith(old + b"/"):
                    opened.path = new + opened.path[len(old) :]
        return packet

    def _remove_if_hidden(self, closed: _OpenFile | None) -> None:
        """Queues the removal of a hidden file whose last handle has been closed.

        FUSE does not remove the file itself once the file's folder is gone.
        """
        if not closed or _HIDDEN not in closed.path:
            return
        if any(opened.path == closed.path for opened in self._opened.values()):
            return
        number = (_OWN_REQUEST | (next(self._numbers) % _OWN_REQUEST)).to_bytes(4)
        self.accept(bytes([REMOVE]) + number + string(closed.path))
        self.own_requests.append(number)

    def reopen(self) -> Generator[bytes, bytes, None]:
        """Reopens every handle on a new server. The generator yields requests, and is sent their replies."""
        yield HELLO
        number = bytes(4)
        for opened in list(self._opened.values()):
            reply = b"\0"
            for path in self._candidate_paths(opened.path):
                if opened.flags is None:
                    reply = yield bytes([OPENDIR]) + number + string(path)
                else:
                    flags = opened.flags & ~(_CREATE | _TRUNCATE | _EXCLUSIVE)
                    reply = yield bytes([OPEN]) + number + string(path) + flags.to_bytes(4) + bytes(4)
                if reply[0] == HANDLE:
                    break
            opened.server_handle = _split(reply[5:])[0] if reply[0] == HANDLE else None
            if opened.server_handle is None:
                continue
            for _ in range(opened.batches_listed):
                yield bytes([READDIR]) + number + string(opened.server_handle)
            if opened.appends:
                reply = yield bytes([FSTAT]) + number + string(opened.server_handle)
                opened.size_at_reopening = int.from_bytes(reply[9:17]) if reply[0] == ATTRS else 0

    def _candidate_paths(self, path: bytes) -> Iterator[bytes]:
        """Yields each path at which an open file may be, since a rename that was not answered may have happened."""
        yield path
        for request in self.pending.values():
            if request.kind in (RENAME, _POSIX_RENAME) and (path + b"/").startswith(request.subject + b"/"):
                new_path, _ = _split(request.rest)
                yield new_path + path[len(request.subject) :]
