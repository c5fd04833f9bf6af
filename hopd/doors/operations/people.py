"""Handles the operations on keys and users, and those that describe the daemon."""

from hopd.api import people
from hopd.api.fields import Removed
from hopd.core.errors import UsageError, blaming
from hopd.core.sizes import parse_size
from hopd.doors.operations.call import Call, handler
from hopd.fleet.accounts.principal import Action
from hopd.fleet.accounts.secret_service import MAX_SECRETS
from hopd.fleet.accounts.ssh_keys import PublicKey, read_public_keys
from hopd.fleet.accounts.users import comment_of


@handler
async def show_version(call: Call, request: people.ShowVersion) -> people.Version:
    return people.Version(version=call.fleet.info.version)


@handler
async def list_drivers(call: Call, request: people.ListDrivers) -> list[people.DriverView]:
    return [people.DriverView(**driver) for driver in call.fleet.info.drivers]


@handler
async def who_am_i(call: Call, request: people.WhoAmI) -> people.AccountView:
    account = await call.fleet.users.own_account(call.who)
    counts = {
        "boxes": account.all_boxes,
        "live_boxes": account.use.boxes,
        "secrets": len(call.fleet.secrets.all(call.who)),
    }
    return people.AccountView(
        name=account.user.name,
        admin=account.user.admin,
        keys=[key.fingerprint for key in account.keys],
        use=account.use.model_dump() | counts | account.kept,
        limits=account.user.quota.model_dump() | {"secrets": MAX_SECRETS},
    )


def _read_keys(call: Call, content: bytes) -> list[PublicKey]:
    with blaming("keys"):
        keys = read_public_keys(content)
    call.subject.extend(key.fingerprint for key in keys)
    return keys


@handler
async def add_keys(call: Call, request: people.AddKeys) -> people.AddedKeys:
    keys = _read_keys(call, request.keys)
    await call.fleet.users.add_own_keys(call.who, keys)
    return people.AddedKeys(keys=[key.fingerprint for key in keys])


@handler
async def list_keys(call: Call, request: people.ListKeys) -> list[people.KeyView]:
    return [
        people.KeyView(
            fingerprint=key.fingerprint,
            comment=comment_of(key),
            current=key.fingerprint == call.who.key,
            created_at=key.created_at,
        )
        for key in await call.fleet.users.own_keys(call.who)
    ]


@handler
async def remove_keys(call: Call, request: people.RemoveKeys) -> Removed:
    if not request.fingerprint:
        raise UsageError("key rm needs a key", "give its fingerprint, from key ls", field="fingerprint")
    keys = await call.fleet.users.remove_own_keys(call.who, request.fingerprint)
    return Removed(removed=[key.fingerprint for key in keys])


@handler
async def add_user(call: Call, request: people.AddUser) -> people.UserView:
    call.who.require(Action.ADMINISTER)
    keys = _read_keys(call, request.keys)
    user = await call.fleet.users.add(call.who, request.name, keys, admin=request.admin)
    return people.UserView(name=user.name, admin=user.admin, keys=[key.fingerprint for key in keys])


@handler
async def list_users(call: Call, request: people.ListUsers) -> list[people.UserView]:
    return [people.UserView(**user) for user in await call.fleet.users.describe(call.who, request.removed)]


@handler
async def remove_user(call: Call, request: people.RemoveUser) -> people.RemovedUser:
    removed = await call.fleet.users.remove(call.who, request.name, purge=request.purge)
    if request.purge and removed[0].id != call.who.user_id:
        await call.fleet.users.wait_for_purge(call.who, removed)
    return people.RemovedUser(removed=[request.name.lower()], purged=request.purge)


@handler
async def set_quota(call: Call, request: people.SetQuota) -> people.QuotaView:
    limits = request.model_dump(exclude={"name"}, exclude_none=True)
    changes = {kind: _parse_limit(kind, text) for kind, text in limits.items()}
    account = await call.fleet.users.set_quota(call.who, request.name, changes)
    return people.QuotaView(
        name=account.user.name, limits=account.user.quota.model_dump(), use=account.use.model_dump()
    )


def _parse_limit(kind: str, text: str) -> int | None:
    if text.lower() in ("none", "unlimited"):
        return None
    if kind != "boxes":
        with blaming(kind):
            return parse_size(text, f"--{kind}")
    if not (text.isdecimal() and len(text) < 10):
        raise UsageError(f"{text[:40]!r} is not a number of boxes", "give --boxes a number, or none", field=kind)
    return int(text)


@handler
async def read_audit(call: Call, request: people.ReadAudit) -> list[people.AuditView]:
    entries = await call.fleet.users.read_audit(call.who, request.user, request.limit)
    return [people.AuditView(**entry.model_dump()) for entry in entries]
