"""Storing secrets. No command ever shows a value."""

from typing import Annotated, Any

from cyclopts import Parameter

from hopd.core.errors import UsageError
from hopd.doors import rendering
from hopd.doors.cli.caller import Caller, Json, Workspace, app
from hopd.doors.usage import make_app
from hopd.fleet.accounts.pasted_secrets import MAX_VALUE
from hopd.fleet.accounts.secret_service import SecretInfo, check_secret_name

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
    git_only: Annotated[
        bool, Parameter(help="Add it only to git's requests, and let it push only hopd/* branches.", show_default=False)
    ] = False,
    query: Annotated[str | None, Parameter(help="Also put it in this parameter of those requests' URLs.")] = None,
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
    info, warnings = await caller.fleet.secrets.set(
        caller.who, name, value, workspace=workspace, in_box=in_box, hosts=host or (), git_only=git_only, query=query
    )
    scope = f"the workspace {info.secret.workspace}" if info.secret.workspace else "your account"
    reach = "new commands get it as an environment variable" if info.secret.in_box else "it stays out of your boxes"
    await caller.show(json, _view(info), f"stored {name} for {scope}; {reach}\n")
    for warning in warnings:
        caller.tell(warning)


@secret.command
async def ls(*, json: Json = False, caller: Caller) -> None:
    """List your secrets, and which one pays"""
    found = caller.fleet.secrets.all(caller.who)
    rows = (
        (it.secret.name, it.secret.workspace or "(all)", "value" if it.secret.in_box else "placeholder", _use(it))
        for it in found
    )
    await caller.show(
        json, [_view(it) for it in found], rendering.table(("NAME", "WORKSPACE", "BOX SEES", "USE"), rows)
    )


@secret.command
async def rm(name: Name, /, *, workspace: Workspace = None, json: Json = False, caller: Caller) -> None:
    """Remove a secret"""
    await caller.fleet.secrets.remove(caller.who, name, workspace=workspace)
    await caller.show(json, {"removed": [name]}, f"removed {name}\n")


def _use(info: SecretInfo) -> str:
    if info.payer is None:
        return (
            ",".join(info.secret.hosts)
            + " (git only)" * info.secret.git_only
            + f" (?{info.secret.query}=)" * bool(info.secret.query)
        )
    return "pays" if info.payer == info.secret.name else "unused"


def _view(info: SecretInfo) -> dict[str, Any]:
    it, pays = info.secret, info.payer == info.secret.name
    return it.model_dump(include={"name", "in_box", "hosts", "git_only", "query"}) | {
        "workspace": it.workspace or None,
        "pays": pays,
    }
