"""Reads the tar that `home set` is given, and packs it anew with only what may go into a box's home."""

import bz2
import gzip
import io
import json
import lzma
import posixpath
import re
import tarfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from box_guest.protocol.text import decode
from hopd.core.errors import RefusedError, UsageError
from hopd.egress.providers import AGENT_CREDENTIALS, MODEL_CREDENTIALS

MAX_SIZE = 32 * 1024 * 1024
"""Of the tar, and of its contents."""
MAX_ENTRIES = 20_000
_EXAMPLE = "tar -C ~ -ch .claude/skills .gitconfig | ssh cli@HOST home set"
_CREDENTIAL_FILES = (".credentials.json", ".codex/auth.json")
_CREDENTIAL_FIELDS = ("primaryApiKey", "claudeAiOauth", *MODEL_CREDENTIALS)
_CREDENTIAL = re.compile(rb"sk-(ant-[a-z]{3}\d\d|proj|svcacct)-[\w-]{60}")
_AGENT_SETTINGS = re.compile(r"\.claude\.json.*|\.claude/(backups/.*|settings(\.local)?\.json)")
_MACOS_LITTER = re.compile(r"(.*/)?(\._[^/]*|\.DS_Store)", re.DOTALL)


@dataclass(frozen=True)
class HomeArchive:
    packed: bytes
    """A gzipped tar."""
    files: list[str]
    size: int


class _Bounded(io.RawIOBase):
    """Stops a small archive that unpacks into a huge header, which `tarfile` would read whole."""

    def __init__(self, source: io.BufferedIOBase) -> None:
        self._source, self.size = source, 0

    def read(self, size: int = -1) -> bytes:
        self.size += len(data := self._source.read(size))
        if self.size > MAX_SIZE + MAX_ENTRIES * 2048:
            raise too_large()
        return data


def too_large() -> UsageError:
    return UsageError(
        f"a home may have {MAX_SIZE >> 20} MiB and {MAX_ENTRIES:,} files",
        "leave out histories and caches, such as .claude/projects",
    )


def read_home_archive(data: bytes, credentials: Iterable[bytes]) -> HomeArchive:
    """`credentials` are the values of the user's own, which no file may hold."""
    if len(data) > MAX_SIZE:
        raise too_large()
    packed, entries, size, known = io.BytesIO(), dict[str, tarfile.TarInfo](), 0, list(credentials)
    try:
        with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=3) as target:
            for entry, content in _entries(data):
                _check_place(entry, entries)
                _check_for_credentials(entry.name, content, known)
                entries[entry.name], size = entry, size + entry.size
                target.addfile(entry, io.BytesIO(content))
    except (tarfile.TarError, EOFError, OSError, zlib.error, lzma.LZMAError, RecursionError):
        raise UsageError("stdin is not a whole tar, plain or packed with gzip, bzip2 or xz", _EXAMPLE) from None
    if not (files := sorted(name for name, entry in entries.items() if not entry.isdir())):
        raise UsageError("the tar has no files", _EXAMPLE)
    return HomeArchive(packed.getvalue(), files, size)


def _entries(data: bytes) -> Iterator[tuple[tarfile.TarInfo, bytes]]:
    size, stream = 0, _Bounded(_unpacked(data))
    with tarfile.open(fileobj=stream, mode="r|") as source:
        for count, member in enumerate(source):
            if count >= MAX_ENTRIES or (size := size + member.size) > MAX_SIZE:
                raise too_large()
            name = posixpath.normpath(member.name)
            if name == "." or _MACOS_LITTER.fullmatch(name):
                continue
            if not (member.isfile() or member.isdir() or member.issym() or member.islnk()):
                raise UsageError(f"{name!r:.200} is a device or a pipe", "leave it out")
            content = file.read() if member.isfile() and (file := source.extractfile(member)) else b""
            entry = tarfile.TarInfo(name)
            entry.type = tarfile.REGTYPE if member.isfile() else member.type
            entry.linkname = posixpath.normpath(member.linkname) if member.linkname else ""
            entry.size, entry.mode = len(content), member.mode & 0o755 | (0o700 if member.isdir() else 0o600)
            yield entry, content
        # `tarfile` takes an archive that was cut off between two files for a whole one.
        if stream.size < source.offset + tarfile.BLOCKSIZE:
            raise EOFError


def _unpacked(data: bytes) -> io.BufferedIOBase:
    """`tarfile` could do this, but then nothing could count the bytes that come out."""
    source: io.BufferedIOBase = io.BytesIO(data)
    for start, module in ((b"\x1f\x8b", gzip), (b"BZh", bz2), (b"\xfd7zXZ", lzma)):
        if data.startswith(start):
            source = module.open(source)
    return source


def _check_place(entry: tarfile.TarInfo, earlier: dict[str, tarfile.TarInfo]) -> None:
    name, shown = entry.name, f"{entry.name!r:.200}"
    if name.startswith(("/", "../")) or name == ".." or len(name) > 1024 or not name.isprintable():
        raise UsageError(f"{shown} is not a plain path below the home folder", _EXAMPLE)
    if re.match(r"(home|Users)/[^/]+/\.|root/\.", name):
        raise UsageError(f"{shown} has the home folder's own path in front", _EXAMPLE)
    steps = name.split("/")
    for above in ("/".join(steps[:depth]) for depth in range(1, len(steps))):
        if above in earlier and not earlier[above].isdir():
            raise UsageError(f"{shown} is below a file or a link", "give tar -h, which packs what links lead to")
    leads_to = posixpath.normpath(posixpath.join(posixpath.dirname(name), entry.linkname))
    if (entry.issym() and leads_to.startswith(("/", ".."))) or (entry.islnk() and entry.linkname not in earlier):
        raise UsageError(f"{shown} is a link that leads out of the home", "give tar -h, which packs what links lead to")


def _check_for_credentials(name: str, content: bytes, known: list[bytes]) -> None:
    is_a_login = f"/{name}".endswith(tuple(f"/{it}" for it in _CREDENTIAL_FILES))
    if (
        is_a_login
        or _CREDENTIAL.search(content)
        or any(value in content for value in known)
        or (_AGENT_SETTINGS.fullmatch(name) and _names_a_credential(name, content))
    ):
        raise RefusedError(
            f"{name!r:.200} holds an agent's credential, which must stay out of boxes",
            f"leave it out, and store the credential with secret set {AGENT_CREDENTIALS[-1 if 'codex' in name else 1]}",
        )


def _names_a_credential(name: str, content: bytes) -> bool:
    try:
        settings = json.loads(decode(content).strip() or "{}")
        fields = {**settings, **settings.get("env", {})}
    except (ValueError, TypeError, AttributeError):
        raise UsageError(
            f"{name!r:.200} is not a JSON object, so Claude Code would not read it", "correct it"
        ) from None
    return any(fields.get(field) for field in _CREDENTIAL_FIELDS)
