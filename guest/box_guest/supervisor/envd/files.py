"""A sandbox's files. As in E2B, they are read and written as root, and what is made belongs to the caller's user.

Each file operation runs in a thread, since the supervisor's own event loop serves /wrk.
"""

import asyncio
import errno
import grp
import os
import pwd
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from io import FileIO
from itertools import islice
from shutil import rmtree

from box_guest.protocol.streams import Message
from box_guest.supervisor.envd.calls import Call, CallError
from box_guest.supervisor.processes import run_as_root

MAX_ENTRIES = 100_000
_METADATA = "user.e2b."
_PIECE = 1024 * 1024


def describe(path: str) -> Message:
    """Returns E2B's entry for a path. A symlink has the type and mode of its target, if that exists."""
    status = os.lstat(path)
    target_status = status
    entry: Message = {"name": _text(os.path.basename(path) or "/"), "path": _text(path), "size": str(status.st_size)}
    if stat.S_ISLNK(status.st_mode):
        entry |= {"isSymlink": True, "symlinkTarget": _text(os.path.realpath(path))}
        with suppress(OSError):
            target_status = os.stat(path)
    seconds, nanoseconds = divmod(status.st_mtime_ns, 10**9)
    entry |= {
        "type": _file_type(target_status.st_mode),
        "mode": target_status.st_mode & 0o777,
        "permissions": stat.filemode(status.st_mode),
        "owner": str(status.st_uid),
        "group": str(status.st_gid),
        "metadata": _metadata(path),
        "modifiedTime": f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(seconds))}.{nanoseconds:09}Z",
    }
    with suppress(KeyError):
        entry["owner"] = pwd.getpwuid(status.st_uid).pw_name
    with suppress(KeyError):
        entry["group"] = grp.getgrgid(status.st_gid).gr_name
    return entry


def _file_type(mode: int) -> str:
    if stat.S_ISDIR(mode):
        return "FILE_TYPE_DIRECTORY"
    if stat.S_ISLNK(mode):
        return "FILE_TYPE_SYMLINK"
    return "FILE_TYPE_FILE"


def _text(name: str) -> str:
    """Replaces the bytes of a name that are not UTF-8. The SDKs cannot decode them, and would fail the whole folder."""
    return os.fsencode(name).decode(errors="replace")


def _metadata(path: str | int) -> dict[str, str]:
    """Returns a file's E2B metadata, which is kept in its extended attributes."""
    with suppress(OSError):
        names = (name for name in os.listxattr(path) if name.startswith(_METADATA))
        return {_text(name.removeprefix(_METADATA)): os.getxattr(path, name).decode(errors="replace") for name in names}
    return {}


def _set_owner(path: str | int, user: pwd.struct_passwd) -> None:
    with suppress(OSError):  # All of /wrk has one owner.
        os.chown(path, user.pw_uid, user.pw_gid)


def _make_folders(path: str, user: pwd.struct_passwd) -> None:
    """Creates a folder and its missing parents, and makes `user` the owner of each new one."""
    missing = []
    while not os.path.lexists(path):
        missing.append(path)
        path = os.path.dirname(path)
    for folder in reversed(missing):
        with suppress(FileExistsError):
            os.mkdir(folder, 0o755)
            _set_owner(folder, user)


def check_folder(path: str) -> None:
    if not stat.S_ISDIR(os.stat(path).st_mode):
        raise CallError("invalid_argument", f"path is not a directory: {path}")


async def get_info(call: Call) -> Message:
    try:
        request = await call.request()
        path = call.path(request.get("path", ""))
        return {"entry": await asyncio.to_thread(describe, path)}
    except NotADirectoryError as error:
        raise CallError("not_found", f"{error.filename}: {os.strerror(errno.ENOENT)}") from None


async def make_dir(call: Call) -> Message:
    def make(path: str) -> Message:
        if os.path.lexists(path):
            check_folder(path)
            raise CallError("already_exists", f"directory already exists: {path}")
        _make_folders(path, call.user)
        return {"entry": describe(path)}

    request = await call.request()
    return await asyncio.to_thread(make, call.path(request.get("path", "")))


async def move(call: Call) -> Message:
    def prepare() -> None:
        os.lstat(source)  # This fails if the source is missing, before any folder is made.
        _make_folders(os.path.dirname(destination), call.user)

    request = await call.request()
    source = call.path(request["source"])
    destination = call.path(request["destination"])
    await asyncio.to_thread(prepare)
    try:
        await asyncio.to_thread(os.rename, source, destination)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        # The home is a mount of its own, so moves between mounts are common. `mv` keeps owners and metadata.
        exit_code = await run_as_root(["mv", "-fT", "--", source, destination])
        if exit_code != 0:
            raise
    return {"entry": await asyncio.to_thread(describe, destination)}


async def remove(call: Call) -> Message:
    def delete(path: str) -> Message:
        if os.path.isdir(path) and not os.path.islink(path):
            rmtree(path)
        else:
            with suppress(FileNotFoundError):
                os.unlink(path)
        return {}

    request = await call.request()
    if not request.get("path"):  # An empty path would mean the whole home.
        raise CallError("invalid_argument", "the path is empty")
    return await asyncio.to_thread(delete, call.path(request["path"]))


def walk(folder: str, depth: int) -> Iterator[os.DirEntry[str]]:
    """Yields the entries under a folder, down to `depth` levels: by name, with each folder just before its contents."""
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    for entry in entries:
        yield entry
        if depth > 1 and entry.is_dir(follow_symlinks=False):
            with suppress(OSError):
                yield from walk(entry.path, depth - 1)


async def list_dir(call: Call) -> Message:
    def list_entries(folder: str, depth: int) -> Message:
        check_folder(folder)
        paths = [entry.path for entry in islice(walk(folder, depth), MAX_ENTRIES + 1)]
        if len(paths) > MAX_ENTRIES:
            raise CallError("invalid_argument", f"{folder} has over {MAX_ENTRIES:,} entries; give a smaller depth")
        entries = []
        for path in paths:
            with suppress(OSError):  # The file may have been removed since it was listed.
                entries.append(describe(path))
        return {"entries": entries}

    request = await call.request()
    folder = call.path(request.get("path", ""))
    depth = min(request.get("depth") or 1, 200)
    return await asyncio.to_thread(list_entries, folder, depth)


def _open(path: str, flags: int) -> FileIO:
    """Opens a regular file, and refuses any other kind."""
    # Without O_NONBLOCK, a named pipe would hold the thread for ever.
    descriptor = os.open(path, flags | os.O_NONBLOCK, 0o644)
    mode = os.fstat(descriptor).st_mode
    if not stat.S_ISREG(mode):
        os.close(descriptor)
        problem = "a directory" if stat.S_ISDIR(mode) else "not a file"
        raise CallError("invalid_argument", f"path {path!r} is {problem}")
    return FileIO(descriptor, "w" if flags & os.O_WRONLY else "r")


async def download(call: Call) -> None:
    """Sends a message with the file's size, and then that many bytes.

    If the size is not known, as in /proc, the message has none and the file is sent to its end.
    """
    request = await call.request()
    path = call.path(request["path"])
    file = await asyncio.to_thread(_open, path, os.O_RDONLY)
    try:
        status = await asyncio.to_thread(os.fstat, file.fileno())
        size = 0 if path.startswith(("/proc/", "/sys/")) else status.st_size
        await call.stream.send({"size": size or None})
        left = size or 2**62
        while left:
            data = await asyncio.to_thread(file.read, min(left, _PIECE))
            if not data:
                break
            left -= len(data)
            await call.stream.write(data)
    finally:
        await asyncio.to_thread(file.close)


async def upload(call: Call) -> Message:
    """Reads a message that names a file, and writes the rest of the stream to that file.

    The file is written in place, so it keeps its mode and its links.
    """

    def create() -> FileIO:
        _make_folders(os.path.dirname(path), user)
        file = _open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        _set_owner(file.fileno(), user)
        return file

    def write(data: bytearray) -> None:
        """Writes all of `data`, and leaves it empty."""
        while data:
            written = file.write(data)
            del data[:written]

    def finish(data: bytearray) -> Message:
        write(data)
        for name in _metadata(file.fileno()):
            os.removexattr(file.fileno(), _METADATA + name)
        for name, value in request["metadata"].items():
            os.setxattr(file.fileno(), _METADATA + name, value.encode())
        file.close()
        return {"name": os.path.basename(path), "type": "file", "path": path, "metadata": request["metadata"]}

    request = await call.request()
    path = call.path(request["path"])
    user = call.user
    unwritten = bytearray()
    file = await asyncio.to_thread(create)
    try:
        while data := await call.stream.read():
            unwritten += data
            if len(unwritten) >= _PIECE:
                await asyncio.to_thread(write, unwritten)
        return await asyncio.to_thread(finish, unwritten)
    finally:
        if not file.closed:
            await asyncio.to_thread(file.close)
