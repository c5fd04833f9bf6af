"""Serves `git fetch` from a task's saves. That needs no git: a list of refs, and the packs that the box made.

It speaks version 0 of the protocol, which every client falls back to. A box that has a machine answers for its own
refs, and the saved ones are added to its list. So each attempt can be fetched, whatever has become of the repository.
"""

import re
import shlex
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field

from box_guest.protocol.pkt_lines import FLUSH, MAX_DATA, data_size, pkt_line
from box_guest.protocol.requests import RunCommand
from box_guest.protocol.streams import LinkLostError, Stream
from box_guest.protocol.wire import Kind
from hopd.core.errors import UnavailableError, UsageError
from hopd.doors.ssh import shell
from hopd.doors.ssh.session import Session
from hopd.fleet.accounts.principal import Principal
from hopd.fleet.boxes.service import Connection
from hopd.fleet.fleet import Fleet
from hopd.fleet.runs.workdir import folder_command
from hopd.fleet.saves.saved_work import SavedRepository
from hopd.store.records import Box

# git-lfs tries git-lfs-transfer first. If that fails, as for a box that does not exist, it tries git-lfs-authenticate.
_READS_ONLY = re.compile(r"git[- ]upload-(pack|archive) .*|git-lfs-(transfer|authenticate) .* download", re.DOTALL)
_OID = re.compile("[0-9a-f]{40,64}")
# In git's side-band, the first byte of a line says whether the rest is part of the pack or a message for the user.
_PACK = b"\x01"
_MESSAGE = b"\x02"
_MOST_LINES = 5_000_000
_MOST_LISTED = 32 * 1024 * 1024
"""The most bytes in a list of refs, or of wants."""
# The box is asked for saved attempts too, which are at none of its refs.
_ANY_OBJECT = {"GIT_CONFIG_PARAMETERS": "'uploadpack.allowanysha1inwant=true'"}


def only_fetches(command: str) -> bool:
    return bool(_READS_ONLY.fullmatch(command))


def fetched_folder(command: str) -> str | None:
    """Returns the folder that `git fetch`, `pull`, `clone` or `ls-remote` asks for, or None for any other command."""
    with suppress(ValueError):
        match shlex.split(command[:8192]):
            case ["git-upload-pack", folder] | ["git", "upload-pack", folder]:
                return folder
    return None


class _Lines:
    """Reads git's pkt-lines from a source of bytes."""

    def __init__(self, read: Callable[[], Awaitable[bytes]]) -> None:
        self._read = read
        self.unread = bytearray()

    async def _take(self, size: int) -> bytes:
        while len(self.unread) < size:
            more = await self._read()
            if not more:
                break
            self.unread += more
        taken = bytes(self.unread[:size])
        del self.unread[:size]
        return taken

    async def next(self) -> bytes | None:
        """Returns the next line's data. That is b"" for a flush, and None at the end of the input."""
        header = await self._take(4)
        if not header:
            return None
        try:
            return await self._take(data_size(header) or 0)
        except ValueError as error:
            raise UsageError(str(error), "use git fetch") from None

    async def up_to_a_flush(self) -> list[bytes] | None:
        """Returns the lines before the next flush, or None if the input ends first."""
        lines = []
        size = 0
        while line := await self.next():
            lines.append(line)
            size += len(line)
            if size > _MOST_LISTED:
                raise UsageError(f"the list of refs is over {_MOST_LISTED >> 20} MiB", "delete some refs")
        return None if line is None else lines


def _words(line: bytes) -> list[str]:
    return line.decode(errors="replace").split()


@dataclass
class _Request:
    """What a client asks for, before it says what it has."""

    lines: list[bytes]
    wanted: set[str] = field(default_factory=set)
    options: set[str] = field(default_factory=set)
    is_shallow: bool = False

    def __post_init__(self) -> None:
        for line in self.lines:
            words = _words(line)
            if not words:
                continue
            kind, *rest = words
            if kind == "want":
                self.wanted.update(rest[:1])
                self.options.update(rest[1:])
            elif kind.startswith("deepen"):
                self.is_shallow = True


@dataclass
class Fetch:
    """One client's fetch from a repository that has saves."""

    _fleet: Fleet
    _who: Principal
    _box: Box
    _saved: SavedRepository
    _session: Session

    def __post_init__(self) -> None:
        self._client = _Lines(self._session.read)

    async def serve_saves(self) -> None:
        """Answers the fetch from the saves alone."""
        saved = self._saved
        latest = saved.latest
        # With the commits that the pack builds on among its refs, a client that has them says so at once.
        bases = {f"refs/hopd/base-{number}": oid for number, oid in enumerate(latest.needs, 1)}
        refs = latest.refs | saved.attempts_refs | bases | {saved.own_ref: latest.tip}
        capabilities = f"thin-pack ofs-delta side-band-64k shallow symref=HEAD:{saved.own_ref}"
        first = f"{latest.tip} HEAD\0{capabilities} object-format={saved.object_format} agent=hopd"
        listing = [first, *(f"{oid} {name}" for name, oid in sorted(refs.items()))]
        await self._session.write(b"".join(map(pkt_line, listing)) + FLUSH)
        request = _Request(await self._client.up_to_a_flush() or [])
        if request.is_shallow:
            await self._session.write(pkt_line("ERR hopd: saved work has no history to cut; leave out --depth"))
        elif request.wanted:
            await self._send_saved(request)

    async def serve_with_the_box(self, connection: Connection, command: str) -> int | str:
        """Answers the fetch from the box, from the saves or from both, by what is wanted. Returns the exit status."""
        opening = RunCommand(op="command", command=command, env=connection.env | _ANY_OBJECT)
        try:
            with await connection.link.open(opening) as stream:
                listing = await _read_listing(stream)
                if not listing:
                    self._session.complain(
                        f"hopd: {self._box.name} no longer has that repository; these are its saves\n"
                    )
                    await self.serve_saves()
                    return 0
                box_oids = {words[0] for words in map(_words, listing) if words}
                await self._session.write(b"".join(map(pkt_line, self._with_saved_refs(listing))) + FLUSH)
                request = _Request(await self._client.up_to_a_flush() or [])
                latest = self._saved.latest
                saved_oids = {latest.tip, *latest.refs.values(), *self._saved.attempts_refs.values()}
                saves_can_answer = request.wanted <= saved_oids and not request.is_shallow
                box_can_answer = request.wanted <= box_oids
                if saves_can_answer and not box_can_answer:
                    stream.write_eof()
                    await self._send_saved(request)
                    return 0
                read_so_far = b"".join(map(pkt_line, request.lines)) + FLUSH + self._client.unread
                only_saved = (request.wanted & saved_oids) - box_oids
                if not only_saved:
                    return await shell.relay(stream, self._session, read_so_far)
                stream.write_eof()
            return await self._serve_both(connection, command, only_saved, read_so_far)
        except LinkLostError:
            raise await connection.explain_loss() from None

    async def _serve_both(self, connection: Connection, command: str, saved: set[str], request: bytes) -> int | str:
        """Lends the box the saved commits, which it may have lost or never had, and asks it again."""
        pack, _ = await self._fleet.saved.pack(self._who, self._box, self._saved, saved)
        argv = folder_command("serve", folder=self._saved.place, size=len(pack), command=command)
        opening = RunCommand(op="command", command=shlex.join(argv), env=connection.env | _ANY_OBJECT)
        with await connection.link.open(opening) as stream:
            await stream.write(pack)
            if not await _read_listing(stream):
                hint = "fetch refs/attempts/N and the box's own branches one after the other"
                raise UnavailableError(f"{self._box.name} cannot add the saved attempts to this fetch", hint)
            return await shell.relay(stream, self._session, request)

    def _with_saved_refs(self, listing: list[bytes]) -> list[bytes]:
        """Returns the box's list of refs with the saved refs added.

        The first line also carries the box's capabilities. In a repository with no commit, that line names no ref.
        """
        first, _, capabilities = listing[0].partition(b"\0")
        lines = [line for line in (first, *listing[1:]) if not line.endswith(b" capabilities^{}")]
        shallow = [line for line in lines if line.startswith(b"shallow ")]
        refs = {}
        for line in lines:
            oid, _, name = line.strip().partition(b" ")
            if oid != b"shallow":
                refs[name] = oid
        refs.setdefault(self._saved.own_ref.encode(), self._saved.latest.tip.encode())
        refs |= {name.encode(): oid.encode() for name, oid in self._saved.attempts_refs.items()}
        merged = [b"%s %s" % (oid, name) for name, oid in refs.items()]
        return [b"%s\0%s" % (merged[0], capabilities.replace(b"multi_ack ", b"")), *merged[1:], *shallow]

    async def _send_saved(self, request: _Request) -> None:
        pack, needs = await self._fleet.saved.pack(self._who, self._box, self._saved, request.wanted)
        lacking = await self._negotiate(needs, "multi_ack_detailed" in request.options)
        if lacking is None:
            return
        if lacking:
            advice = "if this fetch fails, first fetch that from origin, or from where it was pushed from"
            await self._session.write(
                pkt_line(_MESSAGE + f"hopd: this work builds on {min(lacking)}; {advice}\n".encode())
            )
        for start in range(0, len(pack), MAX_DATA - 1):
            await self._session.write(pkt_line(_PACK + pack[start : start + MAX_DATA - 1]))
        await self._session.write(FLUSH)
        if not lacking and self._saved.latest.tip in request.wanted:
            await self._fleet.saved.note_fetch(self._who, self._box, self._saved.latest.tip)

    async def _negotiate(self, needs: set[str], is_detailed: bool) -> set[str] | None:
        """Listens to what the client has. Returns the needed commits that it did not name, or None if it left."""
        lacking = set(needs)
        common = None
        for _ in range(_MOST_LINES):
            line = await self._client.next()
            if line is None:
                return None
            match _words(line):
                case ["have", oid] if _OID.fullmatch(oid):
                    lacking.discard(oid)
                    # For a pack that needs nothing any commit will do, and spares a warning that none is in common.
                    if not lacking and not common:
                        common = oid
                        await self._session.write(pkt_line(f"ACK {oid} ready" if is_detailed else f"ACK {oid}"))
                case ["done"]:
                    if is_detailed or not common:
                        await self._session.write(pkt_line(f"ACK {common}" if common else "NAK"))
                    break
                case [] if is_detailed or not common:
                    await self._session.write(pkt_line("NAK"))
        return lacking


async def _read_listing(stream: Stream) -> list[bytes] | None:
    """Returns the list of refs that git prints in the box, or None if git ends before the list does."""
    return await _Lines(lambda: _read_output(stream)).up_to_a_flush()


async def _read_output(stream: Stream) -> bytes:
    """Returns the next piece of stdout, or b"" at its end.

    What the box says on stderr before it lists its refs is dropped, since the saves then take the box's place.
    """
    while True:
        kind, data = await stream.read_any()
        if not data or kind is not Kind.ERRORS:
            return data
