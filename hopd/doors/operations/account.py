"""Handles the operations on secrets, home files and tokens. No reply ever holds a secret's value."""

import secrets

import anyio

from box_guest.protocol.durations import duration_in_words
from hopd.api import account
from hopd.api.fields import Removed
from hopd.doors.e2b import API_PATH
from hopd.doors.operations.call import Call, handler
from hopd.fleet.accounts.api_tokens import TokenLimits
from hopd.fleet.accounts.home_archive import MAX_SIZE
from hopd.fleet.accounts.secret_service import SecretInfo
from hopd.fleet.base.durations import seconds
from hopd.fleet.boxes.options import parse_labels
from hopd.fleet.views.models import view_home

FLEET_MCP_PATH = "/mcp"
BOX_MCP_PATH = "/mcp/box"


@handler
async def set_secret(call: Call, request: account.SetSecret) -> account.SecretView:
    info, warnings = await call.fleet.secrets.set(
        call.who,
        request.name,
        request.value,
        workspace=request.workspace,
        in_box=request.in_box,
        hosts=request.hosts,
        git_only=request.git_only,
        query=request.query,
    )
    for warning in warnings:
        call.tell(warning)
    return _view_secret(info)


@handler
async def list_secrets(call: Call, request: account.ListSecrets) -> list[account.SecretView]:
    return [_view_secret(info) for info in call.fleet.secrets.all(call.who)]


def _view_secret(info: SecretInfo) -> account.SecretView:
    secret = info.secret
    return account.SecretView(
        **secret.model_dump(include={"name", "in_box", "hosts", "git_only", "query"}),
        workspace=secret.workspace or None,
        pays=info.payer == secret.name,
        is_credential=info.payer is not None,
    )


@handler
async def remove_secret(call: Call, request: account.RemoveSecret) -> Removed:
    await call.fleet.secrets.remove(call.who, request.name, workspace=request.workspace)
    return Removed(removed=[request.name])


@handler
async def set_home(call: Call, request: account.SetHome) -> account.HomeView:
    tar = await call.read_all(MAX_SIZE)
    return view_home(await call.fleet.homes.set(call.who, request.workspace, tar))


@handler
async def list_homes(call: Call, request: account.ListHomes) -> list[account.HomeView]:
    return [view_home(home) for home in await call.fleet.homes.all(call.who)]


@handler
async def remove_home(call: Call, request: account.RemoveHome) -> account.RemovedHome:
    await call.fleet.homes.remove(call.who, request.workspace)
    return account.RemovedHome(removed=[request.workspace])


@handler
async def attach(call: Call, request: account.Attach) -> None:
    box = await call.find(request.box)
    public_url = call.fleet.info.public_url
    name = f"{box.name[:30]}-{secrets.token_hex(3)}"
    async with call.fleet.boxes.connect(call.who, box, call.tell):
        token = await call.fleet.tokens.issue(call.who, name, box)
        await call.send(
            account.Attachment(
                provider="hopd",
                sandboxId=box.id,
                mcpUrl=public_url + BOX_MCP_PATH,
                token=token,
                tokenName=name,
                authHeaders={"Authorization": f"Bearer {token}"},
                allowOrigin=public_url,
            )
        )
        if request.keep_alive:
            await anyio.sleep_forever()


def _limits_of(request: account.TokenOptions) -> TokenLimits:
    labels = parse_labels(request.labels)
    return TokenLimits(request.workspace, labels, request.read_only, seconds(request.ttl, "--ttl"))


@handler
async def new_token(call: Call, request: account.NewToken) -> account.IssuedToken:
    limits = _limits_of(request)
    token = await call.fleet.tokens.issue(call.who, request.name, limits=limits)
    public_url = call.fleet.info.public_url
    url = public_url + FLEET_MCP_PATH
    advice = f"it is shown only now; send it as a bearer token to {url} or {public_url}/api/v1"
    if limits.ttl:
        advice += f"; it ends in {duration_in_words(limits.ttl)}"
    call.advise(advice)
    return account.IssuedToken(name=request.name.lower(), token=token, url=url)


@handler
async def list_tokens(call: Call, request: account.ListTokens) -> list[account.TokenView]:
    shown = {"name", "created_at", "workspace", "labels", "read_only", "expires_at"}
    tokens = await call.fleet.tokens.all(call.who)
    return [account.TokenView(**token.model_dump(include=shown), box=token.box_id) for token in tokens]


@handler
async def remove_token(call: Call, request: account.RemoveToken) -> Removed:
    await call.fleet.tokens.revoke(call.who, request.name)
    return Removed(removed=[request.name.lower()])


@handler
async def new_e2b_key(call: Call, request: account.NewE2bKey) -> account.E2bVariables:
    name = f"e2b-{secrets.token_hex(3)}"
    key = await call.fleet.tokens.issue(call.who, name, limits=_limits_of(request), for_e2b=True)
    call.subject.append(name)
    call.advise(f"the key is shown only now; to revoke it: token rm {name}")
    public_url = call.fleet.info.public_url
    return account.E2bVariables(E2B_API_URL=public_url + API_PATH, E2B_SANDBOX_URL=public_url, E2B_API_KEY=key)
