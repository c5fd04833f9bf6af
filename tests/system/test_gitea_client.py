"""The client for Gitea, against a real one. `test_stored_forges.py` has the part of this that `make test` runs."""

from functools import partial

import pytest

from hopd.egress.addresses import PrivateAllowlist
from hopd.egress.dialer import Dialer
from hopd.forges.connecting import Connector
from hopd.forges.errors import ForgeRefusedError
from tests.support.forges.conformance import *  # noqa: F403
from tests.support.forges.real_gitea import GiteaStage, add_people
from tests.support.gitea import gitea, gitea_program
from tests.support.internet import PUBLIC, own_network

pytestmark = [pytest.mark.anyio, pytest.mark.extended]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    program = gitea_program()
    with own_network(), gitea(program, tmp_path_factory.mktemp("gitea")) as running:
        add_people(running)
        yield running


@pytest.fixture
def stage(server):
    return GiteaStage(server)


@pytest.fixture
def connect(server):
    connector = Connector.guarded(Dialer(PrivateAllowlist()), server.certificate.read_text())
    return partial(connector, "gitea", f"https://{PUBLIC}/api/v1")


async def test_a_token_that_is_not_an_admins_finds_the_writers_or_says_that_it_cannot(server, stage, connect):
    forge = connect(server.token_of["writer"])
    people = [stage.account(login) for login in ("me", "writer", "reader", "stranger")]
    assert [account.login for account in people if await forge.can_write(stage.repository, account)] == ["me", "writer"]

    server.api("POST", "orgs", username="company")
    server.api("POST", "orgs/company/repos", name="app")
    server.api("PUT", "repos/company/app/collaborators/writer", permission="write")
    with pytest.raises(ForgeRefusedError, match="make its account an admin"):
        await forge.can_write("company/app", stage.account("reader"))
