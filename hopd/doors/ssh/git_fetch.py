"""Serves `git fetch` from an archived box. That needs no git: a list of refs, and the one pack that the box made."""

import re
import shlex
from contextlib import suppress

from box_guest.pkt_lines import FLUSH, MAX_DATA, data_size, pkt_line
from hopd.doors.ssh.session import Session
from hopd.errors import UsageError
from hopd.fleet.work.saved_work import SavedBranch

_READS_ONLY = re.compile(r"git[- ]upload-(pack|archive) .*|git-lfs-transfer .* download", re.DOTALL)
_PACK, _MESSAGE = b"\x01", b"\x02"
_MOST_LINES = 5_000_000


def only_fetches(command: str) -> bool:
    return bool(_READS_ONLY.fullmatch(command))


def fetched_folder(command: str) -> str | None:
    """None unless the command is that of `git fetch`, `pull`, `clone` or `ls-remote`."""
    with suppress(ValueError):
        match shlex.split(command[:8192]):
            case ["git-upload-pack", folder] | ["git", "upload-pack", folder]:
                return folder
    return None


class _Lines:
    def __init__(self, session: Session) -> None:
        self._session, self._held = session, bytearray()

    async def _take(self, size: int) -> bytes:
        while len(self._held) < size and (more := await self._session.read()):
            self._held += more
        taken = bytes(self._held[:size])
        del self._held[:size]
        return taken

    async def next(self) -> list[str] | None:
        """Its words: none for a flush, and None at the end."""
        if not (header := await self._take(4)):
            return None
        try:
            return (await self._take(data_size(header) or 0)).decode(errors="replace").split()
        except ValueError as error:
            raise UsageError(str(error), "use git fetch") from None


async def serve(session: Session, box: str, branch: SavedBranch, pack: bytes) -> bool:
    """Version 0 of the protocol, which every client falls back to. Returns whether the client now has the branch."""
    own = f"refs/heads/hopd/{box}"
    # With the commits that the pack builds on among its refs, a client that has them says so at once.
    bases = {f"refs/hopd/base-{number}": oid for number, oid in enumerate(branch.needs, 1)}
    refs = sorted((branch.refs | bases | {own: branch.tip}).items())
    object_format = "sha1" if len(branch.tip) == 40 else "sha256"
    offers = f"thin-pack ofs-delta side-band-64k shallow symref=HEAD:{own} object-format={object_format} agent=hopd"
    listing = [f"{branch.tip} HEAD\0{offers}", *(f"{oid} {ref}" for ref, oid in refs)]
    await session.write(b"".join(map(pkt_line, listing)) + FLUSH)

    lines, wanted = _Lines(session), set[str]()
    while words := await lines.next():
        wanted |= set(words[1:2]) & {oid for _, oid in refs} if words[0] == "want" else set()
        if words[0].startswith("deepen"):
            await session.write(pkt_line(f"ERR hopd: {box} is archived, and has no history to cut; leave out --depth"))
            return False
    if not wanted:
        return False
    lacking, acknowledged = set(branch.needs), False
    for _ in range(_MOST_LINES):
        if (words := await lines.next()) is None:
            return False
        lacking -= set(words[1:2])
        # For a pack that needs nothing any commit will do, and spares a warning that there are none in common.
        if words[:1] == ["have"] and not (lacking or acknowledged) and re.fullmatch("[0-9a-f]{40,64}", words[-1]):
            acknowledged = True
            await session.write(pkt_line(f"ACK {words[-1]}"))
        elif words[:1] != ["have"] and not acknowledged:
            await session.write(pkt_line("NAK"))
        if words == ["done"]:
            break
    if lacking:
        advice = "if this fetch fails, first fetch that from origin, or from the box that was forked"
        await session.write(pkt_line(_MESSAGE + f"hopd: this work builds on {min(lacking)}; {advice}\n".encode()))
    for at in range(0, len(pack), MAX_DATA - 1):
        await session.write(pkt_line(_PACK + pack[at : at + MAX_DATA - 1]))
    await session.write(FLUSH)
    return not lacking and branch.tip in wanted
