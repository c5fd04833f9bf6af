"""What has been spent on models, as a table or as CSV."""

import csv
import io
import re

from box_guest.protocol.text import line
from hopd.api.batches import ReadUsage, Spending, Spent
from hopd.doors import rendering
from hopd.doors.cli.text.screen import Screen, presenter

# A spreadsheet runs a cell that starts with one of these signs. In many countries it also starts a cell at a semicolon.
_START_OF_A_FORMULA = re.compile(r"(^|;)(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])")


@presenter
def read_usage(screen: Screen, request: ReadUsage, spending: Spending) -> str:
    if spending.unpriced_models:
        models = ", ".join(spending.unpriced_models)[:200]
        screen.call.tell(f"the cost leaves out {models}, for which no price is known")
    return _as_csv(spending) if request.csv else _as_table(spending)


def _as_table(spending: Spending) -> str:
    def figures(spent: Spent) -> list[str]:
        return [*(f"{count:,}" for count in spent.tokens.values()), _cost(spent)]

    rows = [[*(getattr(row, key) or "(none)" for key in spending.by), *figures(row)] for row in spending.rows]
    blank_cells = ["" for _ in spending.by[1:]]
    rows.append(["total", *blank_cells, *figures(spending)])
    headings = [*spending.by, *(kind.replace("_", " ") for kind in spending.tokens), "cost"]
    return rendering.table([heading.upper() for heading in headings], rows)


def _cost(spent: Spent) -> str:
    known = f"${spent.cost_usd:,.4f}" if 0 < spent.cost_usd < 0.01 else f"${spent.cost_usd:,.2f}"
    if not spent.unpriced_models:
        return known
    return f"over {known}" if spent.cost_usd else "unknown"


def _as_csv(spending: Spending) -> str:
    """Leaves a row's cost empty if none of it is known, so that it is not taken for nothing."""
    printed = io.StringIO()
    writer = csv.writer(printed, lineterminator="\n")
    writer.writerow([*spending.by, *spending.tokens, "cost_usd", "unpriced_models"])
    for row in spending.rows:
        cost = f"{row.cost_usd:.8f}" if row.cost_usd or not row.unpriced_models else ""
        group = (_as_text(getattr(row, key) or "") for key in spending.by)
        writer.writerow([*group, *row.tokens.values(), cost, _as_text(" ".join(row.unpriced_models))])
    return printed.getvalue()


def _as_text(cell: str) -> str:
    """Keeps a cell from being run as a formula. A box chooses its model's name, and its children's labels."""
    return _START_OF_A_FORMULA.sub(r"\1'", line(cell))
