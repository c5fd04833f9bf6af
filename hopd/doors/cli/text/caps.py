"""The text of the commands for spending caps."""

from box_guest.protocol.text import line
from hopd.api import caps
from hopd.api.caps import CapView
from hopd.api.fields import Removed
from hopd.doors import rendering
from hopd.doors.cli.text.screen import Screen, presenter
from hopd.doors.operations.caps import cap_in_words
from hopd.fleet.billing.cap_standing import in_dollars


@presenter
def set_cap(screen: Screen, request: caps.SetCap, cap: CapView) -> str:
    outlook = ", so work waits" if cap.reached else ""
    return f"set {line(cap_in_words(cap))}; {_spent(cap)} is spent so far{outlook}\n"


@presenter
def list_caps(screen: Screen, request: caps.ListCaps, views: list[CapView]) -> str:
    rows = []
    for cap in views:
        amount = f"{in_dollars(cap.dollars)} a {cap.per}"
        resets = f"in {rendering.time_until(cap.resets_at)}"
        rows.append((f"{cap.kind} {cap.name}", amount, _spent(cap), resets, _remarks(cap)))
    return rendering.table(("ON", "CAP", "SPENT", "RESETS", "NOTE"), rows, screen.width, wrap=True)


@presenter
def remove_cap(screen: Screen, request: caps.RemoveCap, reply: Removed) -> str:
    return "".join(f"removed {line(cap)}\n" for cap in reply.removed)


def _spent(cap: CapView) -> str:
    return in_dollars(round(cap.spent_usd, 4 if cap.spent_usd < 0.01 else 2))


def _remarks(cap: CapView) -> str:
    remarks = []
    if cap.reached:
        remarks.append("reached")
    if cap.limit_usd != cap.dollars:
        remarks.append(f"raised to {in_dollars(cap.limit_usd)} until it resets")
    if cap.set_by_admin:
        remarks.append("set by an admin")
    return "; ".join(remarks)
