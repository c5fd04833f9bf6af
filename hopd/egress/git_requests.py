"""Tells git's and LFS's requests from a forge's other ones, and reads which refs a push would change."""

import json
import re
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import urlsplit

import h11

from box_guest.protocol.pkt_lines import FLUSH, data_size, pkt_line

Kind = Literal["git", "push", "lfs batch"]

_PATH_SEGMENT = r"/(?!\.*(?:/|\Z)|-/)(?:[\w.~+@-]|%20)+"
_REPOSITORY = rf"(?P<repository>(?:{_PATH_SEGMENT})+)"
_OBJECT = r"/(?:info/lfs|gitlab-lfs)/objects/[0-9a-f]{64}(?:/\d+)?"
_LFS_JSON = b"application/vnd.git-lfs+json"
# Each entry has a pattern for the method and target, the Content-Type that is required if any, and the request's kind.
_SHAPES: tuple[tuple[str, bytes, Kind], ...] = (
    (rf"GET {_REPOSITORY}/info/refs\?service=git-(upload|receive)-pack", b"", "git"),
    (rf"POST {_REPOSITORY}/git-upload-pack", b"application/x-git-upload-pack-request", "git"),
    (rf"POST {_REPOSITORY}/git-receive-pack", b"application/x-git-receive-pack-request", "push"),
    (rf"POST {_REPOSITORY}/info/lfs/objects/batch", _LFS_JSON, "lfs batch"),
    (rf"POST {_REPOSITORY}/info/lfs/(locks/)?verify", _LFS_JSON, "git"),
    (rf"(GET|PUT) {_REPOSITORY}{_OBJECT}", b"", "git"),
)
# An API's route can end in a path of the caller's choosing, as in /api/v1/repos/me/app/contents/git-upload-pack.
# A group may be called api too, as in /shop/api/v2.git or /shop/api/v2/app.git, and neither of those is a route.
_API = re.compile(r"/api/(v\d+|graphql)/(?![^/]+\.git\Z)|\A/(repos|repositories|2\.0|rest)/[^/]+/", re.IGNORECASE)
_OWN_BRANCH = re.compile(rb"refs/heads/hopd(/(?!\.)(?!.*\.\.)[\w.+@-]+)+")
_UPDATE = re.compile(rb"[0-9a-f]{40,64} ([0-9a-f]{40,64}) ([^\0\n]+)\n?")
_MAX_UPDATES_SIZE = 256 * 1024


def kind_of(request: h11.Request) -> Kind | None:
    """Returns which kind of git or LFS request this is, or None for one that git and git-lfs would not make."""
    line = f"{request.method.decode()} {request.target.decode()}"
    types = [value.partition(b";")[0].strip() for name, value in request.headers if name == b"content-type"]
    if any(_may_change_the_request(name) for name, _ in request.headers):
        return None
    return _kind_of_line(line, types)


def _kind_of_line(line: str, types: list[bytes]) -> Kind | None:
    for shape, content_type, kind in _SHAPES:
        match = re.fullmatch(shape, line, re.ASCII)
        if match and not _API.search(match["repository"]) and (not content_type or types == [content_type]):
            return kind
    return None


def without_new_logins(batch_reply: bytes, host: str, own_login: bytes) -> bytes:
    """Returns an LFS server's reply, in which each login for a request that hopd itself will sign is `own_login`.

    GitLab answers with a token of its own making, which some versions let write to any branch.
    """
    try:
        reply = json.loads(batch_reply)
        actions = [action for found in reply["objects"] for action in (found.get("actions") or {}).values()]
        for action in actions:
            url = urlsplit(action["href"])
            lines = [f"{method} {url.path}" for method in ("GET", "POST")]
            if url.hostname == host and not url.query and any(_kind_of_line(line, [_LFS_JSON]) for line in lines):
                others = {
                    name: value
                    for name, value in (action.get("header") or {}).items()
                    if name.lower() != "authorization"
                }
                action["header"] = others | {"Authorization": own_login.decode()}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return batch_reply  # It is an error's text, or nothing that git-lfs could use.
    return json.dumps(reply).encode()


def _may_change_the_request(header_name: bytes) -> bool:
    """Returns whether the header could make a server use another method, path or protocol than the request shows."""
    return b"method" in header_name or header_name.startswith((b"x-original", b"x-rewrite", b"upgrade"))


@dataclass(frozen=True)
class Pushable:
    """The branches that a box may make or move."""

    branches: frozenset[str] = frozenset()
    any_of_hopds: bool = True
    """Whether every branch under hopd/ is among them."""

    def refusal_of(self, ref: bytes, *, is_deletion: bool) -> str:
        """Returns why the update is refused, or "" if it is allowed."""
        is_own = any(ref == f"refs/heads/{branch}".encode() for branch in self.branches)
        if not is_deletion and (is_own or (self.any_of_hopds and _OWN_BRANCH.fullmatch(ref))):
            return ""
        if not (self.branches or self.any_of_hopds):
            return "this credential may only fetch here"
        which = "hopd/* branches" if self.any_of_hopds else " or ".join(sorted(self.branches))
        return f"this credential may only make or move {which}"


@dataclass
class Push:
    """What the start of a push says: the refs that it would change, and whether it is allowed."""

    start: bytes = b""
    """The bytes of the body that have been read so far."""
    refs: list[bytes] = field(default_factory=list)
    capabilities: list[bytes] = field(default_factory=list)
    refusal: str = ""
    """The reason for refusing the push. It is empty if the push is allowed."""

    def report(self) -> bytes:
        """Returns the refusal in git's own protocol, so that git prints it beside each ref."""
        lines = [
            pkt_line("unpack ok"),
            *(pkt_line(b"ng %s hopd: %s\n" % (ref, self.refusal.encode())) for ref in self.refs),
        ]
        if b"side-band-64k" not in self.capabilities:
            return b"".join(lines) + FLUSH
        return b"".join(pkt_line(b"\x01" + line) for line in [*lines, FLUSH]) + FLUSH


async def read_push(request: h11.Request, body: AsyncIterator[bytes], pushable: Pushable) -> Push:
    """Reads a push as far as the end of its ref updates. Raises ValueError if they cannot be read for certain."""
    if any(name == b"content-encoding" for name, _ in request.headers):
        raise ValueError("the request is compressed")
    push = Push()
    offset = 0

    async def take(size: int) -> bytes:
        nonlocal offset
        end = offset + size
        while len(push.start) < end:
            more = await anext(body, None) if end <= _MAX_UPDATES_SIZE else None
            if more is None:
                raise ValueError("the request's list of refs is cut off, or over 256 KiB")
            push.start += more
        data = push.start[offset:end]
        offset = end
        return data

    while (header := await take(4)) != FLUSH:
        packet = await take(data_size(header) or 0)
        line, _, capabilities = packet.partition(b"\0")
        push.capabilities += capabilities.split()
        if update := _UPDATE.fullmatch(line):
            new_commit, ref = update.groups()
            push.refs.append(ref[:1000])
            is_deletion = not new_commit.strip(b"0")
            push.refusal = push.refusal or pushable.refusal_of(ref, is_deletion=is_deletion)
        elif not re.fullmatch(rb"shallow [0-9a-f]{40,64}\n?", line):
            raise ValueError("the request is a signed push, or is not a push")
    if b"push-options" in push.capabilities:  # With push options, a forge can be told to merge.
        push.refusal = "this credential may not send push options"
    return push
