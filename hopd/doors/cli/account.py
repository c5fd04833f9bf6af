"""Who you are, and what this daemon offers."""

from box_guest.protocol.text import line
from hopd.core.sizes import format_size
from hopd.doors import rendering
from hopd.doors.cli.caller import Caller, Json, app
from hopd.fleet.accounts.secret_service import MAX_SECRETS
from hopd.store.records import Quota

QUOTA_WORDS = {"boxes": "boxes", "memory": "memory", "disk": "disk", "wrk": "/wrk"}


@app.command
async def drivers(*, json: Json = False, caller: Caller) -> None:
    """List the ways of running boxes"""
    listing = caller.fleet.info.drivers
    rows = (
        (it["name"], it["state"], ",".join(name for name, has in it["capabilities"].items() if has), it["isolation"])
        for it in listing
    )
    notes = "".join(
        rendering.wrapped(f"{it['name']}: ", line(it["note"]), caller.width) for it in listing if it["note"]
    )
    await caller.show(
        json,
        listing,
        rendering.table(("DRIVER", "STATE", "CAPABILITIES", "ISOLATION"), rows, caller.width, wrap=True) + notes,
    )


@app.command
async def version(*, json: Json = False, caller: Caller) -> None:
    """Show the daemon's version"""
    await caller.show(json, {"version": caller.fleet.info.version}, f"hopd {caller.fleet.info.version}\n")


@app.command
async def whoami(*, json: Json = False, caller: Caller) -> None:
    """Show your name, keys, limits and use"""
    account, stored = await caller.fleet.users.own_account(caller.who), len(caller.fleet.secrets.all(caller.who))
    user, use, keys = account.user, account.use, [key.fingerprint for key in account.keys]
    facts = {
        "name": user.name,
        "admin": user.admin,
        "keys": keys,
        # `boxes` has always counted the archived too, which the quota does not.
        "use": use.model_dump()
        | {"boxes": account.all_boxes, "live_boxes": use.boxes, "secrets": stored}
        | account.kept,
        "limits": user.quota.model_dump() | {"secrets": MAX_SECRETS},
    }
    shown: dict[str, object] = {
        "name": user.name,
        "role": "admin" if user.admin else "user",
        "keys": ", ".join(keys),
        **against_quota(use, user.quota),
        **{name: format_size(size) for name, size in account.kept.items()},
        "secrets": f"{stored} of {MAX_SECRETS}",
    }
    await caller.show(json, facts, rendering.fields(shown))


def against_quota(use: Quota, quota: Quota) -> dict[str, object]:
    return {
        word: " of ".join(
            str(amount) if kind == "boxes" else format_size(amount)
            for amount in (getattr(use, kind), getattr(quota, kind))
            if amount is not None
        )
        for kind, word in QUOTA_WORDS.items()
    }
