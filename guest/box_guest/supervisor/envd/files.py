"""A sandbox's files. As in E2B, they are read and written as root, and what is made belongs to the caller's user.

Each job runs in a thread, since the supervisor's own loop serves /wrk.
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
    """A link has the type and mode of what it leads to."""
    own = target = os.lstat(path)
    entry: Message = {"name": _text(os.path.basename(path) or "/"), "path": _text(path), "size": str(own.st_size)}
    if stat.S_ISLNK(own.st_mode):
        entry |= {"isSymlink": True, "symlinkTarget": _text(os.path.realpath(path))}
        with suppress(OSError):
            target = os.stat(path)
    kind = "DIRECTORY" if stat.S_ISDIR(target.st_mode) else "SYMLINK" if stat.S_ISLNK(target.st_mode) else "FILE"
    seconds, nanoseconds = divmod(own.st_mtime_ns, 10**9)
    entry |= {"type": f"FILE_TYPE_{kind}", "mode": target.st_mode & 0o777, "permissions": stat.filemode(own.st_mode)}
    entry |= {"owner": str(own.st_uid), "group": str(own.st_gid), "metadata": _metadata(path)}
    entry["modifiedTime"] = f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(seconds))}.{nanoseconds:09}Z"
    with suppress(KeyError):
        entry["owner"] = pwd.getpwuid(own.st_uid).pw_name
        entry["group"] = grp.getgrgid(own.st_gid).gr_name
    return entry


def _text(name: str) -> str:
    """The SDKs cannot decode a name that is not UTF-8, and would fail for its whole folder."""
    return os.fsencode(name).decode(errors="replace")


def _metadata(path: str | int) -> dict[str, str]:
    with suppress(OSError):
        names = (name for name in os.listxattr(path) if name.startswith(_METADATA))
        return {_text(name.removeprefix(_METADATA)): os.getxattr(path, name).decode(errors="replace") for name in names}
    return {}


def _give(path: str | int, user: pwd.struct_passwd) -> None:
    with suppress(OSError):  # All of /wrk has one owner.
        os.chown(path, user.pw_uid, user.pw_gid)


def _make_folders(path: str, user: pwd.struct_passwd) -> None:
    missing = []
    while not os.path.lexists(path):
        missing.append(path)
        path = os.path.dirname(path)
    for folder in reversed(missing):
        with suppress(FileExistsError):
            os.mkdir(folder, 0o755)
            _give(folder, user)


def check_folder(path: str) -> None:
    if not stat.S_ISDIR(os.stat(path).st_mode):
        raise CallError("invalid_argument", f"path is not a directory: {path}")


async def get_info(call: Call) -> Message:
    try:
        return {"entry": await asyncio.to_thread(describe, call.path((await call.request()).get("path", "")))}
    except NotADirectoryError as error:
        raise CallError("not_found", f"{error.filename}: {os.strerror(errno.ENOENT)}") from None


async def make_dir(call: Call) -> Message:
    def make(path: str) -> Message:
        if os.path.lexists(path):
            check_folder(path)
            raise CallError("already_exists", f"directory already exists: {path}")
        _make_folders(path, call.user)
        return {"entry": describe(path)}

    return await asyncio.to_thread(make, call.path((await call.request()).get("path", "")))


async def move(call: Call) -> Message:
    def prepare() -> None:
        os.lstat(source)
        _make_folders(os.path.dirname(destination), call.user)

    request = await call.request()
    source, destination = call.path(request["source"]), call.path(request["destination"])
    await asyncio.to_thread(prepare)
    try:
        await asyncio.to_thread(os.rename, source, destination)
    except OSError as error:
        # The home is a mount of its own, so moves between mounts are common. `mv` keeps owners and metadata.
        if error.errno != errno.EXDEV or await run_as_root(["mv", "-fT", "--", source, destination]):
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

    if not (given := (await call.request()).get("path")):  # It would mean the whole home.
        raise CallError("invalid_argument", "the path is empty")
    return await asyncio.to_thread(delete, call.path(given))


def walk(folder: str, depth: int) -> Iterator[os.DirEntry[str]]:
    """By name, with each folder just before what it holds."""
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    for entry in entries:
        yield entry
        if depth > 1 and entry.is_dir(follow_symlinks=False):
            with suppress(OSError):
                yield from walk(entry.path, depth - 1)


async def list_dir(call: Call) -> Message:
    def listed(folder: str, depth: int) -> Message:
        check_folder(folder)
        paths, entries = [entry.path for entry in islice(walk(folder, depth), MAX_ENTRIES + 1)], []
        if len(paths) > MAX_ENTRIES:
            raise CallError("invalid_argument", f"{folder} has over {MAX_ENTRIES:,} entries; give a smaller depth")
        for path in paths:
            with suppress(OSError):  # It has gone meanwhile.
                entries.append(describe(path))
        return {"entries": entries}

    request = await call.request()
    return await asyncio.to_thread(listed, call.path(request.get("path", "")), min(request.get("depth") or 1, 200))


def _open(path: str, flags: int) -> FileIO:
    """Without O_NONBLOCK, a named pipe would hold the thread for ever."""
    number = os.open(path, flags | os.O_NONBLOCK, 0o644)
    if not stat.S_ISREG(mode := os.fstat(number).st_mode):
        os.close(number)
        raise CallError("invalid_argument", f"path {path!r} is {'a directory' if stat.S_ISDIR(mode) else 'not a file'}")
    return FileIO(number, "w" if flags & os.O_WRONLY else "r")


async def download(call: Call) -> None:
    """Sends a message with the size, and then that many bytes. With no size, as in /proc, it sends all there are."""
    path = call.path((await call.request())["path"])
    file = await asyncio.to_thread(_open, path, os.O_RDONLY)
    try:
        size = (await asyncio.to_thread(os.fstat, file.fileno())).st_size * (not path.startswith(("/proc/", "/sys/")))
        await call.stream.send({"size": size or None})
        left = size or 2**62
        while left and (data := await asyncio.to_thread(file.read, min(left, _PIECE))):
            left -= len(data)
            await call.stream.write(data)
    finally:
        await asyncio.to_thread(file.close)


async def upload(call: Call) -> Message:
    """Takes a message, and then the bytes. The file is written in place, so it keeps its mode and its links."""

    def create() -> FileIO:
        _make_folders(os.path.dirname(path), user)
        file = _open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        _give(file.fileno(), user)
        return file

    def write(data: bytearray) -> None:
        while data:
            del data[: file.write(data)]

    def finish(data: bytearray) -> Message:
        write(data)
        for name in _metadata(file.fileno()):
            os.removexattr(file.fileno(), _METADATA + name)
        for name, value in request["metadata"].items():
            os.setxattr(file.fileno(), _METADATA + name, value.encode())
        file.close()
        return {"name": os.path.basename(path), "type": "file", "path": path, "metadata": request["metadata"]}

    request, held = await call.request(), bytearray()
    path, user = call.path(request["path"]), call.user
    file = await asyncio.to_thread(create)
    try:
        while data := await call.stream.read():
            held += data
            if len(held) >= _PIECE:
                await asyncio.to_thread(write, held)
        return await asyncio.to_thread(finish, held)
    finally:
        if not file.closed:
            await asyncio.to_thread(file.close)
