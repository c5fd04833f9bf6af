"""One `forge set` serves the daemon and its boxes, for a real Gitea with a private address, a port and its own CA."""

from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from hopd.client import AsyncHopd
from hopd.egress.addresses import PrivateAllowlist
from hopd.egress.authority import Authority
from hopd.egress.dialer import Dialer
from hopd.forges.connecting import Connector
from hopd.forges.errors import ForgeDownError
from hopd.forges.protocol import Proposal
from tests.support.daemon import daemon_at_work
from tests.support.gitea import HOST, gitea, gitea_program
from tests.support.internet import PRIVATE, PUBLIC, Site, own_network, serving, with_hosts
from tests.support.receipts import delegated
from tests.support.sdk import address

FORGE = f"{HOST}:3443"
URL = f"https://{FORGE}/me/app.git"


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored-forge")
    program = gitea_program()
    (folder / "hosts").write_text(f"{PRIVATE} {HOST} unlisted.test\n127.0.0.1 localhost\n")
    with ExitStack() as stack:
        stack.enter_context(own_network())
        forge = stack.enter_context(gitea(program, folder, port=3443))
        forge.api("POST", "user/repos", name="app", private=True, auto_init=True)
        authority = Authority(folder / "authority.pem")
        neighbour = stack.enter_context(serving(Site(8443, folder, authority)))
        (folder / "trusted.pem").write_text(forge.certificate.read_text() + authority.certificate)
        flags = ("--egress", HOST, "--egress-allow-private", HOST, "--box-ca-file", folder / "trusted.pem")
        daemon = stack.enter_context(
            daemon_at_work("http://127.0.0.1:1", "--driver", "container", *flags, command=with_hosts(folder / "hosts"))
        )
        me = daemon.start().person("alice")
        me.cli(f"forge set {FORGE} --kind gitea", stdin=forge.tokens[0]).ok()
        yield SimpleNamespace(forge=forge, neighbour=neighbour, daemon=daemon, me=me)


@pytest.mark.anyio
async def test_a_token_is_tried_through_the_address_guards(world):
    me = world.me
    me.cli(f"forge set {FORGE}", stdin="a-made-up-token").refused(4, "401")
    me.cli(f"forge set {FORGE} --kind gitlab", stdin=world.forge.tokens[0]).refused(2, "--kind")
    me.cli("forge set unlisted.test:3443 --kind gitea", stdin="a-made-up-token").refused(4, "--egress-allow-private")
    assert [(forge["host"], forge["account"], forge["last_failure"]) for forge in me.json("forge ls")] == [
        (FORGE, "me", None)
    ]
    # The blocking client's thread may have been started outside this file's network.
    async with AsyncHopd(**address(world.daemon, me)) as hopd:
        assert (await hopd.forges.set(FORGE, world.forge.tokens[1], kind="gitea", workspace="team")).account == "me"
        await hopd.forges.delete(FORGE, workspace="team")
        assert [forge.workspace for forge in await hopd.forges.list()] == [None]


@pytest.mark.anyio
async def test_a_task_clones_and_pushes_with_it_and_its_branch_can_be_proposed(world):
    task = delegated(world.me, "--name fix --repo", URL, "--push -- echo fixed > file")
    assert task["run"]["pushed"], task["message"]

    dialer = Dialer(PrivateAllowlist())
    login = ("gitea", f"https://{PUBLIC}:3443/api/v1", world.forge.tokens[0])
    with pytest.raises(ForgeDownError, match="--box-ca-file"):
        await Connector.guarded(dialer)(*login).account()
    client = Connector.guarded(dialer, world.forge.certificate.read_text())(*login)
    proposal = Proposal(branch="hopd/fix", base=await client.default_branch("me/app"), title="Fix it", body="")
    for _ in range(2):
        pull = await client.open_pull_request("me/app", proposal, "fix")
        await client.post_comment("me/app", pull.number, "Done.", "reply")
    assert (pull.number, pull.head_commit) == (1, task["run"]["head_commit"])
    assert [comment.body for comment in (await client.conversation("me/app", 1)).comments] == ["Done."]


def test_a_box_can_do_no_more_with_a_forges_token_than_fetch_and_push_hopds_branches(world):
    me = world.me
    token = world.forge.tokens[0]
    me.ssh("own", f"git clone -q {URL} && cd app && git commit -qm x --allow-empty").ok()
    assert "may only" in me.ssh("own", "git -C app push origin HEAD:main").err
    assert me.ssh("own", f"curl -s -o /dev/null -w '%{{http_code}}' https://{FORGE}/api/v1/user").ok() == "401"
    assert token not in me.ssh("own", "env; cat .gitconfig app/.git/config").out
    assert token.encode() not in world.daemon.stored_bytes()

    me.ssh("own", f"git ls-remote https://{HOST}:8443/me/app.git")
    assert [headers["Authorization"] for _, headers in world.neighbour.requests] == [None]
    assert world.daemon.person("bob").ssh("his", f"git ls-remote {URL}").status != 0
    me.cli(f"forge rm {FORGE}").ok()
    assert me.ssh("own", "git -C app fetch").status != 0
