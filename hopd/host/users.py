"""hopd user. These work on the database directly, whether or not the daemon runs."""

import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from hopd.doors import rendering
from hopd.doors.usage import make_app
from hopd.errors import UsageError
from hopd.fleet.keys import PublicKey, read_public_keys
from hopd.fleet.names import check_name
from hopd.fleet.users import Users
from hopd.host.parameters import Configured, Json
from hopd.settings import Settings
from hopd.store.database import open_database
from hopd.store.layout import Layout

app = make_app("user", "Add, list and remove the people who may log in.")
_LARGEST_KEY_FILE = 1024 * 1024


@asynccontextmanager
async def open_users(settings: Settings) -> AsyncIterator[Users]:
    layout = Layout(settings.state_dir)
    layout.create()
    async with open_database(layout.database) as database:
        yield Users(database)


def read_key_file(path: str) -> list[PublicKey]:
    try:
        with open(0 if path == "-" else Path(path).expanduser(), "rb") as file:
            return read_public_keys(file.read(_LARGEST_KEY_FILE))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}", "give --key a file such as id_ed25519.pub") from None


@app.command
async def add(
    name: str,
    /,
    *,
    key: Annotated[str, Parameter(help="A file of public keys, or - for stdin.", allow_leading_hyphen=True)],
    admin: Annotated[bool, Parameter(help="Make the user an admin.", show_default=False)] = False,
    settings: Configured,
) -> None:
    """Add a user, or more keys to one."""
    check_name(name, "user")
    keys = read_key_file(key)
    async with open_users(settings) as users:
        user = await users.add(name, keys, admin=admin)
    print(f"{user.name}{' (admin)' * user.admin} can log in with {', '.join(key.fingerprint for key in keys)}")


@app.command
async def ls(*, json: Json = False, settings: Configured) -> None:
    """List the users and their keys."""
    async with open_users(settings) as users:
        found = [(user, [key.fingerprint for key in await users.keys(user)]) for user in await users.all()]
    if json:
        sys.stdout.write(rendering.as_json([{"name": it.name, "admin": it.admin, "keys": keys} for it, keys in found]))
    else:
        rows = ((user.name, "admin" if user.admin else "user", " ".join(keys)) for user, keys in found)
        sys.stdout.write(rendering.table(("NAME", "ROLE", "KEYS"), rows))


@app.command
async def rm(name: str, /, *, settings: Configured) -> None:
    """Stop a user from logging in. Their boxes and secrets are kept."""
    async with open_users(settings) as users:
        await users.remove(name)
    print(f"removed {name.lower()}; adding them again with the same key gives back their boxes and secrets")
