"""Your keys and, for admins, everyone's accounts."""

from typing import Annotated

from cyclopts import Parameter, validators

from hopd.core.errors import UsageError
from hopd.core.sizes import parse_size
from hopd.doors import rendering
from hopd.doors.cli.account import QUOTA_WORDS, against_quota
from hopd.doors.cli.caller import Caller, Context, Json, app
from hopd.doors.usage import make_app
from hopd.fleet.accounts.principal import Action
from hopd.fleet.accounts.ssh_keys import LARGEST_FILE, PublicKey, read_public_keys
from hopd.fleet.accounts.users import comment_of
from hopd.fleet.base.clock import iso_time
from hopd.fleet.base.names import check_name

key = make_app("key", "Manages the keys that you log in with.")
user = make_app("user", "Manages who may log in. It is for admins.")
app.command(key)
app.command(user)


async def _read_keys(caller: Context) -> list[PublicKey]:
    keys = read_public_keys(await caller.terminal.read_input("the public key", LARGEST_FILE))
    caller.subject.extend(it.fingerprint for it in keys)
    return keys


@key.command(name="add")
async def add_key(*, json: Json = False, caller: Caller) -> None:
    """Add the public keys on stdin"""
    await caller.fleet.users.add_own_keys(caller.who, keys := await _read_keys(caller))
    added = [it.fingerprint for it in keys]
    await caller.show(json, {"keys": added}, "".join(f"added {it}\n" for it in added))


@key.command(name="ls")
async def list_keys(*, json: Json = False, caller: Caller) -> None:
    """List your keys"""
    keys, in_use = await caller.fleet.users.own_keys(caller.who), caller.who.key
    views = [
        {
            "fingerprint": it.fingerprint,
            "comment": comment_of(it),
            "current": it.fingerprint == in_use,
            "created_at": iso_time(it.created_at),
        }
        for it in keys
    ]
    rows = ((it["fingerprint"], "yes" if it["current"] else "", it["comment"]) for it in views)
    await caller.show(json, views, rendering.table(("FINGERPRINT", "IN USE", "COMMENT"), rows, caller.width))


@key.command(name="rm")
async def remove_key(
    *fingerprint: Annotated[str, Parameter(help="From key ls; or the start of it, or the key's comment.")],
    json: Json = False,
    caller: Caller,
) -> None:
    """Remove keys, with their connections and tokens"""
    if not fingerprint:
        raise UsageError("key rm needs a key", "give its fingerprint, from key ls")
    removed = [key.fingerprint for key in await caller.fleet.users.remove_own_keys(caller.who, fingerprint)]
    await caller.show(json, {"removed": removed}, "".join(f"removed {one}\n" for one in removed))


@user.command
async def add(
    name: str,
    /,
    *,
    admin: Annotated[bool, Parameter(help="Make the user an admin.", show_default=False)] = False,
    json: Json = False,
    caller: Caller,
) -> None:
    """Add a user, with the public keys on stdin"""
    caller.who.require(Action.ADMINISTER)  # Early, so that nobody is asked for a key only to be refused.
    name, keys = check_name(name, "user"), await _read_keys(caller)
    added = await caller.fleet.users.add(caller.who, name, keys, admin=admin)
    facts = {"name": added.name, "admin": added.admin, "keys": [it.fingerprint for it in keys]}
    await caller.show(json, facts, rendering.user_added(added, keys))


@user.command
async def ls(
    *,
    removed: Annotated[bool, Parameter(help="List those whose data awaits a purge.", show_default=False)] = False,
    json: Json = False,
    caller: Caller,
) -> None:
    """List the users"""
    listing = await caller.fleet.users.describe(caller.who, removed)
    await caller.show(json, listing, rendering.users_table(listing, caller.width))


@user.command
async def rm(
    name: str,
    /,
    *,
    purge: Annotated[bool, Parameter(help="Delete all of their data too.", show_default=False)] = False,
    json: Json = False,
    caller: Caller,
) -> None:
    """Cut a user off, and stop their agents"""
    removed = await caller.fleet.users.remove(caller.who, name, purge=purge)
    if purge and removed[0].id != caller.who.user_id:
        await caller.fleet.users.wait_for_purge(caller.who, removed)
    told = rendering.user_removed(name, purge, await caller.fleet.users.describe(caller.who))
    await caller.show(json, {"removed": [name.lower()], "purged": purge}, told)


@user.command
async def quota(
    name: str,
    /,
    *,
    boxes: Annotated[str | None, Parameter(help="How many, not counting the archived; or none.")] = None,
    memory: Annotated[str | None, Parameter(help="Of their running boxes, such as 8G; or none.")] = None,
    disk: Annotated[str | None, Parameter(help="Of their boxes and snapshots; or none.")] = None,
    wrk: Annotated[str | None, Parameter(help="Of all their /wrk drives; or none.")] = None,
    json: Json = False,
    caller: Caller,
) -> None:
    """Show or set a user's quotas"""
    given = zip(QUOTA_WORDS, (boxes, memory, disk, wrk), strict=True)
    changes = {kind: _limit(kind, it) for kind, it in given if it is not None}
    account = await caller.fleet.users.set_quota(caller.who, name, changes)
    found, use = account.user, account.use
    facts = {"name": found.name, "limits": found.quota, "use": use}
    await caller.show(json, facts, rendering.fields(against_quota(use, found.quota)))


def _limit(kind: str, text: str) -> int | None:
    if text.lower() in ("none", "unlimited"):
        return None
    if kind != "boxes":
        return parse_size(text, f"--{kind}")
    if not (text.isdecimal() and len(text) < 10):
        raise UsageError(f"{text[:40]!r} is not a number of boxes", "give --boxes a number, or none")
    return int(text)


@app.command
async def audit(
    *,
    user: Annotated[str | None, Parameter(help="Only what this user did.")] = None,
    limit: Annotated[
        int, Parameter(help="How many of the latest.", validator=validators.Number(gt=0, lte=100_000))
    ] = 100,
    json: Json = False,
    caller: Caller,
) -> None:
    """Show who did what (for admins)"""
    views = [
        it.model_dump() | {"at": iso_time(it.at)} for it in await caller.fleet.users.read_audit(caller.who, user, limit)
    ]
    rows = (
        (f"{it['at'][:19]}Z", it["user"], it["door"], it["outcome"], f"{it['action']} {it['subject']}") for it in views
    )
    await caller.show(
        json, views, rendering.table(("WHEN", "WHO", "DOOR", "OUTCOME", "WHAT"), rows, caller.terminal.width)
    )
