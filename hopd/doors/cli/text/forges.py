"""The text of the commands for forges."""

from hopd.api import forges
from hopd.api.vocabulary import iso_time
from hopd.doors import rendering
from hopd.doors.cli.text.screen import Screen, presenter


@presenter
def set_forge(screen: Screen, request: forges.SetForge, forge: forges.ForgeView) -> str:
    token = f"the token of {forge.account}" if forge.account else "a token"
    scope = f"the workspace {forge.workspace}" if forge.workspace else "your account"
    return f"stored {token} on {forge.host} for {scope}\n"


@presenter
def list_forges(screen: Screen, request: forges.ListForges, stored: list[forges.ForgeView]) -> str:
    rows = (
        (forge.host, forge.kind, forge.workspace or "(all)", forge.account or "-", _failure_text(forge.last_failure))
        for forge in stored
    )
    return rendering.table(("HOST", "KIND", "WORKSPACE", "ACCOUNT", "LAST FAILURE"), rows, screen.width, wrap=True)


def _failure_text(failure: forges.ForgeFailure | None) -> str:
    if failure is None:
        return "-"
    when = f"{rendering.age(failure.at)} ago"
    if failure.is_over:
        when += ", and working since"
    elif failure.until:
        when += f", until {iso_time(failure.until)}"
    return f"{when}: {failure.message}"
