"""What the groups of queries share."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from hopd.store.database import Database
from hopd.store.records import BUILDER

AMONG = "IN (SELECT value FROM json_each(?))"
"""An SQL test for membership of a list, which is passed as one parameter."""
PRESENT = "NOT removing AND trashed_at IS NULL"
"""An SQL condition that holds for a box that is neither in the trash nor being deleted."""
LISTED = f"{PRESENT} AND serves IS NULL"
"""An SQL condition that holds for a box that is PRESENT, and is not a task's clean machine."""


@dataclass(frozen=True)
class BoxFilter:
    """Selects some of one user's boxes. A query puts `where` in its SQL, and `values` among its parameters."""

    user_id: int
    box_id: str | None = None
    workspace: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    parent_id: str | None = None
    also_labels: Mapping[str, str] = field(default_factory=dict)
    """The labels that a search asks for.

    They are kept apart from `labels`, so that a search can only narrow what a caller may see.
    """

    def with_labels(self, labels: Mapping[str, str]) -> "BoxFilter":
        return replace(self, also_labels=labels)

    def _conditions(self, id_column: str = "id", name_column: str = "name") -> list[tuple[object, ...]]:
        """Returns each condition as a tuple of its SQL and then its parameters."""
        columns = {
            "user_id": self.user_id,
            id_column: self.box_id,
            "workspace": self.workspace,
            "parent_id": self.parent_id,
        }
        conditions: list[tuple[object, ...]] = [
            (f"{column} = ?", value) for column, value in columns.items() if value is not None
        ]
        if self.workspace is not None:
            conditions.append((f"{name_column} != ?", BUILDER))
        for key, value in [*self.labels.items(), *self.also_labels.items()]:
            conditions.append(("json_extract(labels, ?) = ?", f'$."{key}"', value))
        return conditions

    @property
    def is_whole_fleet(self) -> bool:
        """Whether the filter selects all of the user's boxes."""
        return len(self._conditions()) == 1

    @property
    def where(self) -> str:
        """The SQL condition for the table of boxes."""
        clauses = [str(sql) for sql, *_ in self._conditions()]
        return " AND ".join([*clauses, LISTED])

    @property
    def in_box(self) -> str:
        """The SQL condition to use in place of `where` for a table that has a `box_id`."""
        return f"box_id IN (SELECT id FROM boxes WHERE {self.where})"

    @property
    def of_spenders(self) -> tuple[str, list[object]]:
        """The SQL condition and its values for `spenders`, which is the ledger's own record of each box."""
        conditions = self._conditions(id_column="box_id", name_column="box")
        return " AND ".join(str(sql) for sql, *_ in conditions), self.values

    @property
    def values(self) -> list[object]:
        return [value for _, *values in self._conditions() for value in values]


class Queries:
    def __init__(self, database: Database) -> None:
        self._db = database
