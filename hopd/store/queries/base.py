"""What the groups of queries share."""

from typing import NamedTuple

from hopd.store.database import Database

AMONG = "IN (SELECT value FROM json_each(?))"
"""Takes a list as one parameter."""


class BoxFilter(NamedTuple):
    """The boxes that a caller may see. Its fields are the parameters of MATCHING, in order."""

    user_id: int
    box_id: str | None = None


MATCHING = "user_id = ? AND id = coalesce(?, id) AND NOT removing"
IN_MATCHING_BOX = f"box_id IN (SELECT id FROM boxes WHERE {MATCHING})"


class Queries:
    def __init__(self, database: Database) -> None:
        self._db = database
