"""The `hopd user` commands. They work on the database directly, whether or not the daemon is running."""

import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from hopd.api.people import MAX_KEY_FILE
from hopd.core.errors import UsageError
from hopd.doors import rendering
from hopd.doors.usage import make_app
from hopd.fleet.accounts.audit import Audit
from hopd.fleet.accounts.principal import OPERATOR
from hopd.fleet.accounts.quotas import Quotas
from hopd.fleet.accounts.ssh_keys import PublicKey, read_public_keys
from hopd.fleet.accounts.users import Users
from hopd.fleet.base.events import Events
from hopd.fleet.base.names import check_name
from hopd.host.parameters import Configured, Json
from hopd.host.state import audited_flags, operating
from hopd.settings import Settings
from hopd.store.layout import Layout
from hopd.store.queries import Store

app = make_app("user", "Add, list and remove the people who may log in.")


@asynccontextmanager
async def open_users(settings: Settings, action: str = "", *subject: str) -> AsyncIterator[Users]:
    """Yields the operations on users. With no `action` to audit, the caller only reads, so nothing is migrated."""
    layout = Layout(settings.state_dir)
    async with operating(layout, action, *subject, migrate=bool(action)) as database:
        store = Store(database)
        yield Users(store, Quotas(store, layout), Audit(store, time.time), Events(), time.time)


def read_key_file(path: str) -> list[PublicKey]:
    """Returns the public keys in a file, or on stdin if `path` is "-"."""
    source = 0 if path == "-" else Path(path).expanduser()
    try:
        with open(source, "rb") as file:
            return read_public_keys(file.read(MAX_KEY_FILE + 1))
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
    fingerprints = [public_key.fingerprint for public_key in keys]
    async with open_users(settings, "user add", name, *audited_flags(admin=admin), *fingerprints) as users:
        user = await users.add(OPERATOR, name, keys, admin=admin)
        sys.stdout.write(rendering.user_added(user.name, fingerprints, is_admin=user.admin))


@app.command
async def ls(
    *,
    removed: Annotated[bool, Parameter(help="List those whose data awaits a purge.", show_default=False)] = False,
    json: Json = False,
    settings: Configured,
) -> None:
    """List the users and their keys."""
    async with open_users(settings) as users:
        listing = await users.describe(OPERATOR, removed)
    sys.stdout.write(rendering.as_json(listing) if json else rendering.users_table(listing, None))


@app.command
async def rm(
    name: str,
    /,
    *,
    purge: Annotated[bool, Parameter(help="Have the daemon delete all of their data.", show_default=False)] = False,
    settings: Configured,
) -> None:
    """Cut a user off, and stop their agents. Their data is kept until it is purged."""
    async with open_users(settings, "user rm", name, *audited_flags(purge=purge)) as users:
        await users.remove(OPERATOR, name, purge=purge)
        remaining = await users.describe(OPERATOR)
        sys.stdout.write(rendering.user_removed(name, purge, remaining))
