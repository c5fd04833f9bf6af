"""How a forge's client meets a server that is slow, broken, or sends it elsewhere."""

import itertools
import time

import anyio
import httpx2
import pytest

from hopd.egress.addresses import PrivateAllowlist
from hopd.egress.dialer import Dialer
from hopd.forges import errors, gitlab, http
from hopd.forges.connecting import Connector
from tests.support.forges.serving import loopback_connector, on_loopback
from tests.support.forges.world import TOKEN

pytestmark = pytest.mark.anyio
ME = {"id": 1, "login": "me", "username": "me"}
NOW = 1_800_000_000


def client(answer, kind="github", clock=lambda: NOW):
    return Connector(httpx2.MockTransport(answer), clock)(kind, "https://forge.test/api", TOKEN)


@pytest.mark.parametrize(
    ("status", "body", "error"),
    [
        (401, f'{{"message": "{TOKEN} is \\u001b[1m bad"}}', errors.TokenRefusedError),
        (403, '{"message": "needs another scope"}', errors.ForgeRefusedError),
        (404, "<html>", errors.ForgeNotFoundError),
        (422, '{"errors": 7}', errors.ForgeRefusedError),
        (502, "[]", errors.ForgeDownError),
        (504, "", errors.ForgeSlowError),
        (200, "<html>Please log in", errors.ForgeDownError),
        (200, '{"id": "x"}', errors.ForgeDownError),
        (200, "[" * 10_000, errors.ForgeDownError),
        (304, "", errors.ForgeDownError),
        (302, "", errors.ForgeRefusedError),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_each_bad_reply_has_its_type_and_a_safe_message(status, body, error):
    with pytest.raises(error) as caught:
        await client(lambda _: httpx2.Response(status, text=body)).account()
    assert TOKEN not in str(caught.value) and str(caught.value).isprintable()


@pytest.mark.parametrize(
    ("status", "headers", "message", "wait"),
    [
        (403, {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": str(NOW + 900)}, "", 900),
        (429, {"RateLimit-Remaining": "0", "RateLimit-Reset": str(NOW + 20)}, "", 20),
        (403, {"Retry-After": "30"}, "", 30),
        (403, {}, "You have exceeded a secondary rate limit", 60),
        (429, {"Retry-After": "999999999"}, "", 3600),
    ],
)
async def test_nothing_is_sent_until_a_rate_limit_lifts(status, headers, message, wait):
    replies = [httpx2.Response(status, headers=headers, json={"message": message}), httpx2.Response(200, json=ME)]
    now = NOW
    forge = client(lambda _: replies.pop(0), clock=lambda: now)
    for now in (NOW, NOW + wait - 1):  # noqa: B007  The clock reads it.
        with pytest.raises(errors.RateLimitedError) as caught:
            await forge.account()
        assert caught.value.until == NOW + wait and len(replies) == 1
    now = NOW + wait
    assert (await forge.account()).login == "me"


async def test_a_forge_that_never_finishes_is_slow(monkeypatch):
    monkeypatch.setattr(http, "TIMEOUT", 0.01)
    with pytest.raises(errors.ForgeSlowError):
        await client(lambda _: anyio.sleep_forever()).account()


async def test_an_endless_reply_or_list_is_refused():
    async def endless():
        while True:
            yield b" " * (1 << 20)

    with pytest.raises(errors.ForgeRefusedError, match="16 MiB"):
        await client(lambda _: httpx2.Response(200, content=endless())).account()

    hosts = []

    def one_more_page(request):
        hosts.append(request.url.host)
        issue = {"number": 1, "updated_at": "2026-01-01T00:00:00Z", "state": "open", "labels": []}
        return httpx2.Response(200, json=[issue], headers={"Link": '<https://elsewhere.test/>; rel="next"'})

    with pytest.raises(errors.ForgeRefusedError, match="50 pages"):
        await client(one_more_page).labelled_issues("me/app", "agent")
    assert hosts == ["forge.test"] * http.MOST_PAGES


@pytest.mark.parametrize(
    "location",
    ["https://elsewhere.test/user", "https://forge.test:8443/user", "http://forge.test/user", "//a.forge.test"],
)
async def test_a_redirect_is_followed_within_the_forge_and_never_takes_the_token_out(location):
    seen = []

    def answer(request):
        seen.append((request.url.path, request.headers.get("Authorization")))
        return httpx2.Response(301, headers={"Location": "/moved" if len(seen) == 1 else location})

    with pytest.raises(errors.ForgeRefusedError, match="another host"):
        await client(answer).account()
    assert seen == [("/api/user", f"Bearer {TOKEN}"), ("/moved", f"Bearer {TOKEN}")]


async def test_a_log_may_come_from_another_host_whose_refusal_is_not_the_tokens():
    def answer(request):
        if request.url.host == "forge.test":
            return httpx2.Response(302, headers={"Location": "https://logs.test/signed"})
        assert TOKEN not in str(request.headers.raw)
        return httpx2.Response(next(statuses), text="x\n" * (2 << 20) + "the end")

    statuses = iter((200, 401, 404))
    requests = http.ForgeHttp(httpx2.MockTransport(answer), "https://forge.test", TOKEN, gitlab.DIALECT, time.time)
    log = await requests.get_log("/log")
    assert log.endswith("the end") and len(log) == 2 << 20
    with pytest.raises(errors.ForgeDownError):
        await requests.get_log("/log")
    assert await requests.get_log("/log") == ""


async def test_a_private_address_is_called_only_if_the_operator_allows_it():
    calls = itertools.count()

    def answer(_):
        next(calls)
        return httpx2.Response(200, json=ME)

    with on_loopback(answer) as url:
        with pytest.raises(errors.ForgeRefusedError, match="--egress-allow-private"):
            await Connector.guarded(Dialer(PrivateAllowlist()))("gitea", url, TOKEN).account()
        assert (await loopback_connector()("gitea", url, TOKEN).account()).login == "me"
    assert next(calls) == 1
