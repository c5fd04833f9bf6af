"""The text of the commands for a user's account: secrets, home files, tokens, keys, users and notifications."""

import json
import shlex
from collections.abc import Mapping

from box_guest.protocol.text import line
from hopd.api import account, people, web
from hopd.api.fields import Removed
from hopd.api.vocabulary import iso_time
from hopd.core.sizes import format_size
from hopd.doors import rendering
from hopd.doors.cli.text.screen import Screen, presenter

_MOST_PATHS = 20
_QUOTA_WORDS = {"boxes": "boxes", "memory": "memory", "disk": "disk", "wrk": "/wrk"}


@presenter
def set_secret(screen: Screen, request: account.SetSecret, secret: account.SecretView) -> str:
    scope = f"the workspace {secret.workspace}" if secret.workspace else "your account"
    reach = "new commands get it as an environment variable" if secret.in_box else "it stays out of your boxes"
    return f"stored {secret.name} for {scope}; {reach}\n"


@presenter
def list_secrets(screen: Screen, request: account.ListSecrets, secrets: list[account.SecretView]) -> str:
    rows = (
        (secret.name, secret.workspace or "(all)", "value" if secret.in_box else "placeholder", _use_of(secret))
        for secret in secrets
    )
    return rendering.table(("NAME", "WORKSPACE", "BOX SEES", "USE"), rows)


def _use_of(secret: account.SecretView) -> str:
    if secret.is_credential:
        return "pays" if secret.pays else "unused"
    use = ",".join(secret.hosts)
    if secret.git_only:
        use += " (git only)"
    if secret.query:
        use += f" (?{secret.query}=)"
    return use


@presenter
def set_home(screen: Screen, request: account.SetHome, home: account.HomeView) -> str:
    boxes = f"each new box of the workspace {home.workspace}" if home.workspace else "each new box"
    return f"{boxes} gets {len(home.files)} files: {line(_top_paths(home))}\n"


@presenter
def list_homes(screen: Screen, request: account.ListHomes, homes: list[account.HomeView]) -> str:
    rows = (
        (
            home.workspace or "(all)",
            len(home.files),
            format_size(home.size),
            rendering.age(home.updated_at),
            _top_paths(home),
        )
        for home in homes
    )
    return rendering.table(("WORKSPACE", "FILES", "SIZE", "AGE", "HOLDS"), rows, screen.width, wrap=True)


def _top_paths(home: account.HomeView) -> str:
    """Returns the first few of its paths, to a depth of two."""
    paths = list(dict.fromkeys("/".join(path.split("/")[:2]) for path in home.files))
    listed = " ".join(paths[:_MOST_PATHS])
    return listed if len(paths) <= _MOST_PATHS else f"{listed} …"


@presenter
def remove_home(screen: Screen, request: account.RemoveHome, reply: account.RemovedHome) -> str:
    return "removed; the boxes that have the files keep them\n"


@presenter
async def attach(screen: Screen, request: account.Attach, attachment: account.Attachment) -> str:
    box = await screen.call.find(attachment.sandboxId)
    server = {"type": "http", "url": attachment.mcpUrl, "headers": attachment.authHeaders}
    facts = rendering.fields(attachment.model_dump(include={"sandboxId", "mcpUrl", "token", "tokenName"}))
    return f"{facts}\nFor .mcp.json:\n{json.dumps({'mcpServers': {box.name: server}}, indent=2)}\n"


@presenter
def new_token(screen: Screen, request: account.NewToken, issued: account.IssuedToken) -> str:
    return f"{issued.token}\n"


@presenter
def list_tokens(screen: Screen, request: account.ListTokens, tokens: list[account.TokenView]) -> str:
    rows = ((token.name, rendering.age(token.created_at), _reach_of(token)) for token in tokens)
    return rendering.table(("NAME", "AGE", "OPENS"), rows)


def _reach_of(token: account.TokenView) -> str:
    place = f"the workspace {token.workspace}" if token.workspace else "the fleet"
    parts = [token.box or place, *(f"{key}={value}" for key, value in token.labels.items())]
    if token.read_only:
        parts.append("read-only")
    if token.expires_at:
        parts.append(f"for {rendering.time_until(token.expires_at)} more")
    return ", ".join(parts)


@presenter
def remove_token(screen: Screen, request: account.RemoveToken, reply: Removed) -> str:
    return f"revoked {reply.removed[0]}\n"


@presenter
def new_e2b_key(screen: Screen, request: account.NewE2bKey, variables: account.E2bVariables) -> str:
    return "".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables)


@presenter
def show_version(screen: Screen, request: people.ShowVersion, reply: people.Version) -> str:
    return f"hopd {reply.version}\n"


@presenter
def list_drivers(screen: Screen, request: people.ListDrivers, drivers: list[people.DriverView]) -> str:
    rows = []
    notes = []
    for driver in drivers:
        capabilities = ",".join(name for name, has in driver.capabilities.items() if has)
        rows.append((driver.name, driver.state, capabilities, driver.isolation))
        if driver.note:
            notes.append(rendering.wrapped(f"{driver.name}: ", line(driver.note), screen.width))
    return rendering.table(("DRIVER", "STATE", "CAPABILITIES", "ISOLATION"), rows, screen.width, wrap=True) + "".join(
        notes
    )


@presenter
def who_am_i(screen: Screen, request: people.WhoAmI, user: people.AccountView) -> str:
    facts: dict[str, object] = {
        "name": user.name,
        "role": "admin" if user.admin else "user",
        "keys": ", ".join(user.keys),
    }
    facts |= _against_quota(user.use | {"boxes": user.use["live_boxes"]}, user.limits)
    facts |= {kind: format_size(user.use[kind] or 0) for kind in ("starts", "saves", "trash")}
    facts["secrets"] = f"{user.use['secrets']} of {user.limits['secrets']}"
    return rendering.fields(facts)


def _against_quota(use: Mapping[str, int | None], limits: Mapping[str, int | None]) -> dict[str, object]:
    """Returns each use, as in "3G of 8G", or alone if it has no limit."""
    facts: dict[str, object] = {}
    for kind, word in _QUOTA_WORDS.items():
        amounts = [amount for amount in (use[kind], limits[kind]) if amount is not None]
        facts[word] = " of ".join(str(amount) if kind == "boxes" else format_size(amount) for amount in amounts)
    return facts


@presenter
def add_keys(screen: Screen, request: people.AddKeys, added: people.AddedKeys) -> str:
    return "".join(f"added {fingerprint}\n" for fingerprint in added.keys)


@presenter
def list_keys(screen: Screen, request: people.ListKeys, keys: list[people.KeyView]) -> str:
    rows = ((key.fingerprint, "yes" if key.current else "", key.comment) for key in keys)
    return rendering.table(("FINGERPRINT", "IN USE", "COMMENT"), rows, screen.width)


@presenter
def add_user(screen: Screen, request: people.AddUser, user: people.UserView) -> str:
    return rendering.user_added(user.name, user.keys, is_admin=user.admin)


@presenter
def list_users(screen: Screen, request: people.ListUsers, users: list[people.UserView]) -> str:
    return rendering.users_table([user.model_dump() for user in users], screen.width)


@presenter
async def remove_user(screen: Screen, request: people.RemoveUser, reply: people.RemovedUser) -> str:
    remaining = await screen.call.fleet.users.describe(screen.call.who)
    return rendering.user_removed(request.name, reply.purged, remaining)


@presenter
def set_quota(screen: Screen, request: people.SetQuota, quota: people.QuotaView) -> str:
    return rendering.fields(_against_quota(quota.use, quota.limits))


@presenter
def read_audit(screen: Screen, request: people.ReadAudit, entries: list[people.AuditView]) -> str:
    rows = (
        (f"{iso_time(entry.at)[:19]}Z", entry.user, entry.door, entry.outcome, f"{entry.action} {entry.subject}")
        for entry in entries
    )
    return rendering.table(("WHEN", "WHO", "DOOR", "OUTCOME", "WHAT"), rows, screen.terminal.width)


@presenter
def log_in(screen: Screen, request: web.LogIn, link: web.LoginLink) -> str:
    return f"{link.url}\n"


@presenter
def log_out(screen: Screen, request: web.LogOut, reply: web.LoggedOut) -> str:
    return f"logins and links ended: {reply.ended}\n"


@presenter
def list_surfaces(screen: Screen, request: web.ListSurfaces, surfaces: list[web.SurfaceView]) -> str:
    rows = ((surface.name, surface.box or "", surface.kind, surface.url) for surface in surfaces)
    return rendering.table(("NAME", "BOX", "KIND", "URL"), rows)


@presenter
def set_webhook(screen: Screen, request: web.SetWebhook, webhook: web.WebhookView) -> str:
    daily = f", with a digest {webhook.digest}" if webhook.digest else ""
    return f"notices go to {webhook.host} as {webhook.format}{daily}; try it with: notify test\n"


@presenter
def try_webhook(screen: Screen, request: web.TryWebhook, reply: web.Delivered) -> str:
    return "delivered\n"


@presenter
def show_webhook(screen: Screen, request: web.ShowWebhook, webhook: web.WebhookView) -> str:
    return rendering.fields({name: value or "none" for name, value in webhook})


@presenter
def remove_webhook(screen: Screen, request: web.RemoveWebhook, reply: Removed) -> str:
    return "removed your webhook\n"
