"""Storing secrets. No command ever shows a value."""

from typing import Annotated, Any

from cyclopts import Parameter

from hopd.doors import rendering
from hopd.doors.cli.caller import Caller, Context, Json, Workspace, app
from hopd.doors.usage import make_app
from hopd.egress.gateway import CLAUDE_CREDENTIALS
from hopd.errors import UsageError
from hopd.fleet.redaction import SHORTEST
from hopd.fleet.secrets import MAX_VALUE, check_secret_name
from hopd.store.records import Secret

secret = make_app("secret", "Stores credentials and other secrets for your boxes.")
app.command(secret)
Name = Annotated[str, Parameter(help="The environment variable's name.")]


@secret.command(name="set")
async def set_(
    name: Name,
    /,
    *extra: Annotated[str, Parameter(show=False)],
    workspace: Workspace = None,
    host: Annotated[
        list[str] | None, Parameter(help="Keep it out of boxes, and add it to HTTPS requests to this host. May repeat.")
    ] = None,
    in_box: Annotated[
        bool, Parameter(help="Put an agent credential's real value in boxes.", show_default=False)
    ] = False,
    json: Json = False,
    caller: Caller,
) -> None:
    """Store a secret, read from stdin"""
    if extra not in ((), ("-",)):
        raise UsageError(
            "a secret's value goes on stdin, where no process list shows it",
            'printf %s "$VALUE" | ssh cli@HOST secret set NAME',
        )
    value = await caller.terminal.read_input(check_secret_name(name), MAX_VALUE + 2)
    secrets = caller.fleet.secrets
    stored, size = await secrets.set(caller.user, name, value, workspace=workspace, in_box=in_box, hosts=host or ())
    scope = f"the workspace {stored.workspace}" if stored.workspace else "your account"
    reach = "new commands get it as an environment variable" if stored.in_box else "it stays out of your boxes"
    await caller.show(json, _view(caller, stored), f"stored {name} for {scope}; {reach}\n")
    payer = secrets.scope(caller.user.id, stored.workspace).payer()
    if name in CLAUDE_CREDENTIALS and payer and payer.name != name:
        caller.terminal.complain(f"hopd: {payer.name} is set too, and is the one that pays; secret rm removes it\n")
    if size < SHORTEST:
        caller.terminal.complain(f"hopd: a value of under {SHORTEST} characters is not masked in transcripts\n")


@secret.command
async def ls(*, json: Json = False, caller: Caller) -> None:
    """List your secrets, and which one pays"""
    views = [_view(caller, it) for it in caller.fleet.secrets.of(caller.user.id)]
    rows = (
        (
            *(it["name"], it["workspace"] or "(all)", "value" if it["in_box"] else "placeholder"),
            {True: "pays", False: "unused"}[it["pays"]] if it["name"] in CLAUDE_CREDENTIALS else ",".join(it["hosts"]),
        )
        for it in views
    )
    await caller.show(json, views, rendering.table(("NAME", "WORKSPACE", "BOX SEES", "USE"), rows))


@secret.command
async def rm(name: Name, /, *, workspace: Workspace = None, json: Json = False, caller: Caller) -> None:
    """Remove a secret"""
    await caller.fleet.secrets.remove(caller.user, name, workspace=workspace)
    await caller.show(json, {"removed": [name]}, f"removed {name}\n")


def _view(caller: Context, it: Secret) -> dict[str, Any]:
    pays = caller.fleet.secrets.scope(it.user_id, it.workspace).payer() == it
    return {"name": it.name, "workspace": it.workspace or None, "in_box": it.in_box, "hosts": it.hosts, "pays": pays}
