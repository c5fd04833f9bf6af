"""Which requests get a --git-only secret, and which pushes it may make."""

import json

import anyio
import h11
import pytest

from box_guest.protocol.pkt_lines import FLUSH, pkt_line
from hopd.egress.git_requests import Pushable, kind_of, read_push, without_new_logins

PUSH = ("Content-Type", "application/x-git-receive-pack-request")
WITH_A_GIT_ONLY_SECRET = Pushable()
OLD, NEW, NONE = "a" * 40, "b" * 40, "0" * 40


def request(line, *headers):
    method, target = line.split()
    return h11.Request(method=method, target=target, headers=[("Host", "forge.test"), *headers])


def push_of(*lines, headers=(), end=FLUSH, pushable=WITH_A_GIT_ONLY_SECRET):
    async def body():
        for byte in b"".join(map(pkt_line, lines)) + end:
            yield bytes([byte])

    return anyio.run(read_push, request("POST /me/app/git-receive-pack", PUSH, *headers), body(), pushable)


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


@pytest.mark.parametrize(
    ("repository", "is_git"),
    [
        ("/org/My%20Project/_git/app", True),
        ("/shop/api/v2.git", True),
        ("/shop/api/v2/app.git", True),
        ("/shop/api/graphql-server.git", True),
        ("/rest/app.git", True),
        ("/me/app%2f..", False),
        ("/git/api/v4/projects/1/repository/files/app.git", False),
        ("/repos/me/app/contents", False),
    ],
)
def test_a_repository_may_have_a_space_or_be_in_a_group_called_api(repository, is_git):
    assert (kind_of(request(f"GET {repository}/info/refs?service=git-upload-pack")) == "git") == is_git


@pytest.mark.parametrize(("branch", "is_allowed"), [("hopd/job", True), ("feature", True), ("hopd/other", False)])
def test_a_forges_token_moves_only_the_tasks_own_branches(branch, is_allowed):
    pushable = Pushable(frozenset({"hopd/job", "feature"}), any_of_hopds=False)
    assert (not push_of(f"{OLD} {NEW} refs/heads/{branch}", pushable=pushable).refusal) == is_allowed
    assert push_of(f"{OLD} {NONE} refs/heads/{branch}", pushable=pushable).refusal


def test_a_token_that_an_lfs_server_makes_does_not_reach_the_box():
    def action(href):
        return {"href": href, "header": {"authorization": "Basic new-token", "Other": "kept"}}

    own, elsewhere = f"https://forge.test/me/app.git/gitlab-lfs/objects/{'c' * 64}/6", "https://bucket.test/object"
    reply = json.dumps(
        {"objects": [{"actions": {"upload": action(own)}}, {"actions": {"download": action(elsewhere)}}]}
    )
    first, second = json.loads(without_new_logins(reply.encode(), "forge.test", b"Basic placeholder"))["objects"]
    assert first["actions"]["upload"]["header"] == {"Authorization": "Basic placeholder", "Other": "kept"}
    assert second["actions"]["download"] == action(elsewhere)
    assert without_new_logins(b"Not Found", "forge.test", b"") == b"Not Found"
