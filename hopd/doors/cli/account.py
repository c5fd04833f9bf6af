"""Who you are, and what this daemon offers."""

from hopd.doors import rendering
from hopd.doors.cli.caller import Caller, Json, app
from hopd.fleet import secrets


@app.command
async def images(*, json: Json = False, caller: Caller) -> None:
    """List the images that boxes are made from"""
    listing = caller.fleet.catalog.describe()
    await caller.show(json, listing, rendering.images_table(listing, caller.terminal.width))


@app.command
async def whoami(*, json: Json = False, caller: Caller) -> None:
    """Show your name, keys, limits and use"""
    fleet, user = caller.fleet, caller.user
    keys = [key.fingerprint for key in await fleet.users.keys(user)]
    use = {"boxes": len(await fleet.boxes.of(user)), "secrets": len(fleet.secrets.of(user.id))}
    facts = {
        "name": user.name,
        "admin": user.admin,
        "keys": keys,
        "use": use,
        "limits": {"secrets": secrets.MAX_SECRETS},
    }
    shown: dict[str, object] = {
        "name": user.name,
        "role": "admin" if user.admin else "user",
        "keys": ", ".join(keys),
        "boxes": use["boxes"],
        "secrets": f"{use['secrets']} of {secrets.MAX_SECRETS}",
    }
    await caller.show(json, facts, rendering.fields(shown))
