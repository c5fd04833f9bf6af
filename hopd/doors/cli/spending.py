"""What has been spent on models, as a table or as CSV."""

import csv as csv_format
import io
import re
from typing import Annotated

from cyclopts import Parameter

from box_guest.protocol.text import line
from hopd.core.errors import UsageError
from hopd.doors import rendering
from hopd.doors.cli.caller import Caller, Json, app
from hopd.fleet.billing.ledger import Spending, Spent

# A spreadsheet runs a cell that starts with one of these signs. In many countries it also starts a cell at a semicolon.
_START_OF_A_FORMULA = re.compile(r"(^|;)(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])")


@app.command
async def usage(
    *,
    since: Annotated[str | None, Parameter(help="How far to look back. By default, 30d.")] = None,
    month: Annotated[str | None, Parameter(help="Or one month, as YYYY-MM, in UTC.")] = None,
    by: Annotated[
        list[str] | None, Parameter(help="Any of day, model, box, project, label:KEY and user, with commas.")
    ] = None,
    csv: Annotated[bool, Parameter(help="Print CSV, for a spreadsheet.", show_default=False)] = False,
    json: Json = False,
    caller: Caller,
) -> None:
    """Show the tokens and dollars spent"""
    if csv and json:
        raise UsageError("--csv and --json each choose the format", "give one of them")
    spending = await caller.fleet.ledger.spending(caller.who, since, month, by or [])
    await caller.show(json, spending, _as_csv(spending) if csv else _as_table(spending))
    if spending.unpriced_models and not json:
        caller.tell(f"the cost leaves out {', '.join(spending.unpriced_models)[:200]}, for which no price is known")


def _as_table(spending: Spending) -> str:
    def figures(spent: Spent) -> list[str]:
        return [*(f"{count:,}" for count in spent.tokens.values()), _cost(spent)]

    rows = [[*(getattr(row, key) or "(none)" for key in spending.by), *figures(row)] for row in spending.rows]
    rows.append(["total", *[""] * (len(spending.by) - 1), *figures(spending)])
    headings = [*spending.by, *(kind.replace("_", " ") for kind in spending.tokens), "cost"]
    return rendering.table([heading.upper() for heading in headings], rows)


def _cost(spent: Spent) -> str:
    known = f"${spent.cost_usd:,.4f}" if 0 < spent.cost_usd < 0.01 else f"${spent.cost_usd:,.2f}"
    if not spent.unpriced_models:
        return known
    return f"over {known}" if spent.cost_usd else "unknown"


def _as_csv(spending: Spending) -> str:
    """The cost of a row is left empty if none of it is known, so that it is not taken for nothing."""
    printed = io.StringIO()
    writer = csv_format.writer(printed, lineterminator="\n")
    writer.writerow([*spending.by, *spending.tokens, "cost_usd", "unpriced_models"])
    for row in spending.rows:
        cost = f"{row.cost_usd:.8f}" if row.cost_usd or not row.unpriced_models else ""
        group = (_as_text(getattr(row, key) or "") for key in spending.by)
        writer.writerow([*group, *row.tokens.values(), cost, _as_text(" ".join(row.unpriced_models))])
    return printed.getvalue()


def _as_text(cell: str) -> str:
    """A box chooses its model's name, and may choose its children's labels."""
    return _START_OF_A_FORMULA.sub(r"\1'", line(cell))
