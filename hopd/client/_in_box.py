"""The program that reads and writes files in a box. Its text is sent there, and run with `python3 -c`.

It imports next to nothing, since imports are slow in an emulated VM. Its input is fields, each a length of four bytes
and then that many bytes. An entry is a kind, a path and a mode. A link's is followed by its target, and a file's by
pieces and an empty field, without which the file is not put in place. A failure is an errno and a path on stderr.
A link at the path is followed, unless the kind starts with "inner ", as it does below the root of an upload.
"""

import errno
import os
import stat
import sys


def read(path: bytes) -> None:
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
        _check_regular(os.fstat(file.fileno()).st_mode)
        while data := file.read(256 * 1024):
            sys.stdout.buffer.write(data)


def _check_regular(mode: int) -> None:
    if not stat.S_ISREG(mode):
        raise OSError(errno.EISDIR if stat.S_ISDIR(mode) else errno.EINVAL, "")


def _field() -> bytes:
    header = sys.stdin.buffer.read(4)
    size = int.from_bytes(header)
    data = sys.stdin.buffer.read(size)
    if len(header) < 4 or len(data) < size:
        raise EOFError
    return data


def _make_folder(path: bytes) -> None:
    try:
        os.makedirs(path or b".", exist_ok=True)
    except FileExistsError:
        raise OSError(errno.ENOTDIR, "") from None


def write(kind: bytes, path: bytes, given_mode: bytes) -> None:
    replaces_link = kind.startswith(b"inner ") and os.path.islink(path)
    kind = kind.removeprefix(b"inner ")
    if kind == b"folder":
        if replaces_link:
            os.unlink(path)
        return _make_folder(path)
    if os.path.basename(path) in (b"", b".", b".."):
        raise OSError(errno.EISDIR if path else errno.ENOENT, "")
    mode = int(given_mode) if given_mode else None
    if kind == b"file" and not replaces_link:
        path = os.path.realpath(path)
        if os.path.lexists(path):
            present = os.stat(path).st_mode
            _check_regular(present)
            if mode is None and not os.access(path, os.W_OK):  # A rename would ignore that the file is read-only.
                raise OSError(errno.EACCES, "")
            mode = stat.S_IMODE(present) if mode is None else mode
    folder = os.path.dirname(path)
    _make_folder(folder)
    draft = os.path.join(folder, b".hopd-" + os.urandom(8).hex().encode())
    try:
        if kind == b"link":
            os.symlink(_field(), draft)
        else:
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                while data := _field():
                    file.write(data)
            os.chmod(draft, 0o644 if mode is None else mode)
        return os.replace(draft, path)
    except BaseException:
        if os.path.lexists(draft):
            os.unlink(draft)
        raise


def main(arguments: list[str]) -> int:
    path = os.fsencode(arguments[0]) if arguments else b""
    try:
        if arguments:
            read(path)
            return 0
        # A disconnect kills the process group. The writer moves to its own session, so it can still remove its draft.
        if os.fork():
            return os.waitstatus_to_exitcode(os.wait()[1])
        os.setsid()
        while kind := _field():
            path = _field()
            mode = _field()
            write(kind, path, mode)
    except OSError as error:
        os.write(2, b"%s %s" % (errno.errorcode[error.errno or errno.EIO].encode(), path))
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
