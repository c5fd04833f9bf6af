"""`forge set`, `forge ls` and `forge rm`, and how the fleet finds a repository on a stored forge."""

import pytest

from hopd.core.errors import UsageError
from hopd.fleet.forges.clients import NoForgeError
from hopd.forges.errors import ForgeDownError, ForgeError, RateLimitedError
from hopd.store.rotation import drop_unopenable, rotate_key
from tests.support.forges.world import TOKEN

OTHER_TOKEN = "another-made-up-token"


@pytest.fixture(autouse=True)
def world(daemon):
    daemon.forges.world.repository("me/app")
    daemon.forges.world.tokens[OTHER_TOKEN] = "writer"
    return daemon.forges.world


def find(daemon, person, url="https://github.com/me/app", workspace="default"):
    return daemon.run(daemon.forge_clients.find(person.principal.user_id, workspace, url))


def account_at(daemon, remote):
    async def call():
        async with daemon.forge_clients.calling(remote) as forge:
            return (await forge.account()).login

    return daemon.run(call())


def test_a_forge_is_set_listed_and_removed_and_is_no_secret_of_the_users(alice, newcomer, daemon):
    assert "the token of me on github.com" in alice.cli("forge set https://GitHub.com:443/", stdin=f"{TOKEN}\r\n").ok()
    assert alice.json("forge ls") == [
        {
            "host": "github.com",
            "kind": "github",
            "api": "https://api.github.com",
            "workspace": None,
            "account": "me",
            "last_failure": None,
        }
    ]
    assert alice.json("secret ls") == newcomer.json("forge ls") == []
    alice.cli("secret rm forge:github.com").refused(3, "no secret")
    alice.cli("forge rm github.com -w team").refused(3, "leave out -w")
    assert account_at(daemon, find(daemon, alice)) == "me"
    with pytest.raises(NoForgeError):
        find(daemon, newcomer)
    assert alice.cli("forge rm github.com").ok() == "removed github.com\n"
    assert alice.json("forge ls") == []
    with pytest.raises(NoForgeError, match=r"forge set github\.com"):
        find(daemon, alice)


def test_bad_input_and_a_refused_token_replace_nothing(alice, daemon):
    alice.cli("forge set github.com", stdin=TOKEN).ok()
    for words, token, status, said in (
        ("github.com", "a-revoked-token", 4, "401"),
        ("github.com", "", 2, "one word"),
        ("github.com", "two words", 2, "one word"),
        ("github.com", "x" * 5000, 2, "one word"),
        ("git.example.org", TOKEN, 2, "--kind"),
        ("git.example.org --kind svn", TOKEN, 2, "--kind"),
        ("github.com/me/app", TOKEN, 2, "not a forge's host"),
        ("github.com:99999", TOKEN, 2, "not a forge's host"),
        ("github.com --api http://api.github.com", TOKEN, 2, "--api"),
        ("github.com --api https://me:password@api.github.com", TOKEN, 2, "--api"),
    ):
        alice.cli(f"forge set {words}", stdin=token).refused(status, said)
    alice.as_token("--ttl 1h").cli("forge set github.com", stdin=OTHER_TOKEN).refused(4, "may not")
    assert len(alice.json("forge ls")) == 1 and account_at(daemon, find(daemon, alice)) == "me"


def test_a_workspaces_forge_wins_and_a_new_token_is_used_at_once(alice, daemon):
    alice.cli("forge set github.com", stdin=TOKEN).ok()
    alice.cli("forge set github.com -w team", stdin=OTHER_TOKEN).ok()
    remotes = [find(daemon, alice, workspace=workspace) for workspace in ("default", "other", "team")]
    assert [account_at(daemon, remote) for remote in remotes] == ["me", "me", "writer"]
    assert remotes[0].watcher is remotes[1].watcher is not remotes[2].watcher
    alice.cli("forge set github.com", stdin=OTHER_TOKEN).ok()
    assert account_at(daemon, find(daemon, alice)) == "writer"


def test_a_git_url_leads_to_its_forge_and_repository(alice, daemon):
    for words in ("github.com", "gitlab.com", "git.test:3000 --kind gitea --api https://git.test:3000/code/api/v1/"):
        alice.cli(f"forge set {words}", stdin=TOKEN).ok()
    alice.cli("forge set git.test:3000", stdin=OTHER_TOKEN).ok()
    for url, expected in {
        "https://me:password@GITHUB.com:443/me/app.git/": ("github.com", "me/app"),
        "git@github.com:me/app.git": ("github.com", "me/app"),
        "https://gitlab.com/company/team/app": ("gitlab.com", "company/team/app"),
        "https://git.test:3000/code/me/app.git": ("git.test:3000", "me/app"),
        "ssh://git@git.test:2222/code/app.git": ("git.test:3000", "code/app"),
    }.items():
        remote = find(daemon, alice, url)
        assert (remote.stored.host, remote.repository) == expected
    for url in ("https://git.test/me/app", "https://github.com.example.org/me/app"):
        with pytest.raises(NoForgeError):
            find(daemon, alice, url)
    for url in (
        "/wrk/app",
        "http://github.com/me/app",
        "https://github.com/me/%2e%2e",
        "https://github.com/me/app/pull/1",
    ):
        with pytest.raises(UsageError):
            find(daemon, alice, url)


def test_forge_ls_shows_the_last_failure_and_that_it_is_over(alice, daemon, world):
    daemon.forges.failure = ForgeDownError("github.com did not answer")
    assert "could not be tried" in alice.cli("forge set github.com", stdin=TOKEN).err
    assert "github.com did not answer" in alice.cli("forge ls").ok()

    daemon.forges.failure = RateLimitedError(f"a limit on {TOKEN}", world.now() + 600)
    with pytest.raises(ForgeError):
        account_at(daemon, find(daemon, alice))
    daemon.kill()
    daemon.start()
    (forge,) = alice.json("forge ls")
    failure = forge["last_failure"]
    assert (forge["account"], failure["trouble"], failure["is_over"]) == (None, "rate_limited", False)
    assert failure["until"] > failure["at"] and TOKEN not in failure["message"]

    daemon.forges.failure = None
    account_at(daemon, find(daemon, alice))
    (forge,) = alice.json("forge ls")
    assert forge["account"] == "me" and forge["last_failure"]["is_over"]


def test_the_failure_of_a_token_that_has_been_replaced_is_not_the_new_ones(alice, daemon, world):
    alice.cli("forge set github.com", stdin=TOKEN).ok()
    old = find(daemon, alice)
    alice.cli("forge set github.com", stdin=OTHER_TOKEN).ok()
    del world.tokens[TOKEN]
    with pytest.raises(ForgeError):
        account_at(daemon, old)
    assert alice.json("forge ls")[0]["last_failure"] is None


def test_a_token_is_masked_even_once_replaced_and_follows_the_sealing_key(alice, daemon):
    for token in (TOKEN, OTHER_TOKEN):
        alice.cli("forge set github.com", stdin=token).ok()
    alice.cli(f"delegate --name leak echo {TOKEN} {OTHER_TOKEN}").ok()
    alice.cli("wait leak").ok()
    assert "[secret:forge:github.com] [secret:forge:github.com]" in alice.cli("log leak").ok()
    daemon.stop()
    assert TOKEN.encode() not in daemon.stored_bytes() and OTHER_TOKEN.encode() not in daemon.stored_bytes()

    rotate_key(daemon.layout)
    assert account_at(daemon.start(), find(daemon, alice)) == "writer"
    daemon.stop()
    daemon.layout.sealing_key.unlink()
    drop_unopenable(daemon.layout)
    daemon.start()
    assert alice.json("forge ls") == []
