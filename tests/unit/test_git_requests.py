"""Which requests get a --git-only secret, and which pushes it may make."""

import anyio
import h11
import pytest

from box_guest.protocol.pkt_lines import FLUSH, pkt_line
from hopd.egress.git_requests import kind_of, read_push

PUSH = ("Content-Type", "application/x-git-receive-pack-request")
OLD, NEW, NONE = "a" * 40, "b" * 40, "0" * 40


def request(line, *headers):
    method, target = line.split()
    return h11.Request(method=method, target=target, headers=[("Host", "forge.test"), *headers])


def push_of(*lines, headers=(), end=FLUSH):
    async def body():
        for byte in b"".join(map(pkt_line, lines)) + end:
            yield bytes([byte])

    return anyio.run(read_push, request("POST /me/app/git-receive-pack", PUSH, *headers), body())


@pytest.mark.parametrize(
    ("line", "headers", "kind"),
    [
        ("GET /me/app.git/info/refs?service=git-upload-pack", (), "git"),
        ("GET /group/sub/app/info/refs?service=git-receive-pack", (), "git"),
        ("POST /me/app.git/git-receive-pack", (PUSH,), "push"),
        (f"PUT /me/app.git/info/lfs/objects/{'c' * 64}/6", (), "git"),
        ("POST /me/app.git/git-receive-pack", (), None),
        ("POST /me/app.git/git-receive-pack", (PUSH, ("X-HTTP-Method-Override", "DELETE")), None),
        ("POST /me/app.git/git-receive-pack?x=1", (PUSH,), None),
        ("POST /me/app.git/git-receive-pac%6b", (PUSH,), None),
        ("POST /api/v1/repos/me/app/contents/git-receive-pack", (PUSH,), None),
        ("GET /me/../api/v1/user/info/refs?service=git-upload-pack", (), None),
        ("GET /me/app/-/raw/main/info/refs?service=git-upload-pack", (), None),
        ("GET /api/v1/user?x=/info/refs?service=git-upload-pack", (), None),
        ("POST /me/app.git/info/lfs/locks/1/unlock", (), None),
    ],
)
def test_only_gits_own_requests_are_taken_for_git(line, headers, kind):
    assert kind_of(request(line, *headers)) == kind


@pytest.mark.parametrize(
    ("updates", "is_allowed"),
    [
        ([f"{NONE} {NEW} refs/heads/hopd/fix\0report-status"], True),
        ([f"shallow {OLD}", f"{OLD} {NEW} refs/heads/hopd/a/b"], True),
        ([f"{OLD} {NONE} refs/heads/hopd/fix"], False),
        ([f"{OLD} {NEW} refs/heads/hopd/fix", f"{OLD} {NEW} refs/heads/main"], False),
        ([f"{OLD} {NEW} refs/heads/hopd/../main"], False),
        ([f"{OLD} {NEW} refs/heads/hopd"], False),
        ([f"{OLD} {NEW} refs/heads/hopd-x/fix"], False),
        ([f"{OLD} {NEW} refs/tags/hopd/v1"], False),
        ([f"{OLD} {NEW} refs/heads/hopd/fix\0push-options"], False),
    ],
)
def test_a_push_may_only_make_or_move_hopds_branches(updates, is_allowed):
    assert (not push_of(*updates).refusal) == is_allowed


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ("push-cert\0report-status", {}),
        (f"{OLD} {NEW} refs/heads/hopd/fix", {"end": b""}),
        (f"{OLD} {NEW} refs/heads/hopd/fix", {"end": b"0001" + pkt_line(f"{OLD} {NEW} refs/heads/main") + FLUSH}),
        (f"{OLD} {NEW} refs/heads/hopd/fix", {"headers": [("Content-Encoding", "gzip")]}),
    ],
)
def test_a_push_that_cannot_be_read_for_certain_is_refused(line, options):
    with pytest.raises(ValueError, match=r"^the request('s)? "):
        push_of(line, **options)
