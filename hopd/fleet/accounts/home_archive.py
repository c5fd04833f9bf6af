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

from box_guest.agents.manifests import AGENTS
from box_guest.protocol.text import decode
from hopd.core.errors import RefusedError, UsageError
from hopd.egress.dialects import MODEL_CREDENTIALS

MAX_SIZE = 32 * 1024 * 1024
"""The most bytes that the tar may have as it is sent, and also the most that its files may add up to."""
MAX_ENTRIES = 20_000
_MAX_UNPACKED = MAX_SIZE + MAX_ENTRIES * 2048
"""The most bytes of the decompressed tar: its files, and an allowance for each entry's headers and padding."""
_EXAMPLE = "tar -C ~ -ch .claude/skills .gitconfig | ssh cli@HOST home set"
_FOLLOW_LINKS = "give tar -h, which packs what links lead to"
_CREDENTIAL_FILES = {file: secret for agent in AGENTS.values() for file, secret in agent.credential_files.items()}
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
    """The total size of the files, in bytes."""


class _Bounded(io.RawIOBase):
    """A stream that refuses to give more than `_MAX_UNPACKED` bytes.

    `tarfile` has no such limit. It reads a long name or a PAX header whole before it yields the entry, so a few
    hundred compressed bytes could take hundreds of MiB before any size could be checked.

    One `read(_MAX_UNPACKED + 1)` ahead of `tarfile` would not do either. That reads on past the end of the tar, and
    `lzma` fails on zeros that pad the compressed data to a whole block.
    """

    def __init__(self, source: io.BufferedIOBase) -> None:
        self._source = source
        self.bytes_read = 0

    def read(self, size: int = -1) -> bytes:
        data = self._source.read(size)
        self.bytes_read += len(data)
        if self.bytes_read > _MAX_UNPACKED:
            raise too_large()
        return data


def too_large() -> UsageError:
    return UsageError(
        f"a home may have {MAX_SIZE >> 20} MiB and {MAX_ENTRIES:,} files",
        "leave out histories and caches, such as .claude/projects",
    )


def read_home_archive(data: bytes, credentials: Iterable[bytes]) -> HomeArchive:
    """Checks a user's tar, and packs it anew.

    `credentials` are the values of the user's own agent credentials, which no file may hold.
    """
    if len(data) > MAX_SIZE:
        raise too_large()
    known_values = list(credentials)
    packed = io.BytesIO()
    entries: dict[str, tarfile.TarInfo] = {}
    size = 0
    try:
        with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=3) as target:
            for entry, content in _entries(data):
                _check_place(entry, entries)
                _check_for_credentials(entry.name, content, known_values)
                entries[entry.name] = entry
                size += entry.size
                target.addfile(entry, io.BytesIO(content))
    except (tarfile.TarError, EOFError, OSError, zlib.error, lzma.LZMAError, RecursionError):
        raise UsageError("stdin is not a whole tar, plain or packed with gzip, bzip2 or xz", _EXAMPLE) from None
    files = sorted(name for name, entry in entries.items() if not entry.isdir())
    if not files:
        raise UsageError("the tar has no files", _EXAMPLE)
    return HomeArchive(packed.getvalue(), files, size)


def _entries(data: bytes) -> Iterator[tuple[tarfile.TarInfo, bytes]]:
    """Yields a new header for each entry of the tar that is worth keeping, with the entry's content."""
    size = 0
    stream = _Bounded(_unpacked(data))
    with tarfile.open(fileobj=stream, mode="r|") as source:
        for count, member in enumerate(source):
            size += member.size
            if count >= MAX_ENTRIES or size > MAX_SIZE:
                raise too_large()
            name = posixpath.normpath(member.name)
            if name == "." or _MACOS_LITTER.fullmatch(name):
                continue
            if not (member.isfile() or member.isdir() or member.issym() or member.islnk()):
                raise UsageError(f"{name!r:.200} is a device or a pipe", "leave it out")
            file = source.extractfile(member) if member.isfile() else None
            content = file.read() if file else b""
            yield _new_header(member, name, len(content)), content
        # `tarfile` takes an archive that was cut off between two files for a whole one.
        if stream.bytes_read < source.offset + tarfile.BLOCKSIZE:
            raise EOFError


def _new_header(member: tarfile.TarInfo, name: str, size: int) -> tarfile.TarInfo:
    """Returns a header without the member's owner and times, and with a mode that lets the owner alone write."""
    entry = tarfile.TarInfo(name)
    entry.type = tarfile.REGTYPE if member.isfile() else member.type
    entry.linkname = posixpath.normpath(member.linkname) if member.linkname else ""
    entry.size = size
    owners_rights = 0o700 if member.isdir() else 0o600
    entry.mode = (member.mode & 0o755) | owners_rights
    return entry


def _unpacked(data: bytes) -> io.BufferedIOBase:
    """Returns a stream of the decompressed tar.

    `tarfile` can detect the compression itself, but then `_Bounded` could not count the decompressed bytes.
    """
    source: io.BufferedIOBase = io.BytesIO(data)
    for magic, module in ((b"\x1f\x8b", gzip), (b"BZh", bz2), (b"\xfd7zXZ", lzma)):
        if data.startswith(magic):
            source = module.open(source)
    return source


def _check_place(entry: tarfile.TarInfo, earlier: dict[str, tarfile.TarInfo]) -> None:
    """Refuses an entry whose path or link would not land where it should, below the home folder.

    `tarfile.data_filter` cannot do this. It resolves paths on the local disk, where this tar is never unpacked, and it
    accepts an absolute path by making it relative.
    """
    name = entry.name
    shown = f"{name!r:.200}"
    if name.startswith(("/", "../")) or name == ".." or len(name) > 1024 or not name.isprintable():
        raise UsageError(f"{shown} is not a plain path below the home folder", _EXAMPLE)
    if re.match(r"(home|Users)/[^/]+/\.|root/\.", name):
        raise UsageError(f"{shown} has the home folder's own path in front", _EXAMPLE)
    steps = name.split("/")
    for depth in range(1, len(steps)):
        ancestor = "/".join(steps[:depth])
        if ancestor in earlier and not earlier[ancestor].isdir():
            raise UsageError(f"{shown} is below a file or a link", _FOLLOW_LINKS)
    leads_to = posixpath.normpath(posixpath.join(posixpath.dirname(name), entry.linkname))
    is_symlink_out = entry.issym() and leads_to.startswith(("/", ".."))
    is_hard_link_out = entry.islnk() and entry.linkname not in earlier
    if is_symlink_out or is_hard_link_out:
        raise UsageError(f"{shown} is a link that leads out of the home", _FOLLOW_LINKS)


def _check_for_credentials(name: str, content: bytes, known_values: list[bytes]) -> None:
    replacement = next((secret for file, secret in _CREDENTIAL_FILES.items() if f"/{name}".endswith(f"/{file}")), None)
    if (
        replacement
        or _CREDENTIAL.search(content)
        or any(value in content for value in known_values)
        or (_AGENT_SETTINGS.fullmatch(name) and _names_a_credential(name, content))
    ):
        secret_name = replacement or ("OPENAI_API_KEY" if "codex" in name else "CLAUDE_CODE_OAUTH_TOKEN")
        raise RefusedError(
            f"{name!r:.200} holds an agent's credential, which must stay out of boxes",
            f"leave it out, and store the credential with secret set {secret_name}",
        )


def _names_a_credential(name: str, content: bytes) -> bool:
    """Returns whether one of Claude Code's settings files sets a credential, at its top level or under `env`."""
    try:
        settings = json.loads(decode(content).strip() or "{}")
        fields = {**settings, **settings.get("env", {})}
    except (ValueError, TypeError, AttributeError):
        raise UsageError(
            f"{name!r:.200} is not a JSON object, so Claude Code would not read it", "correct it"
        ) from None
    return any(fields.get(field) for field in _CREDENTIAL_FIELDS)
