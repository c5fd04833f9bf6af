"""The whole daemon in numbers. No label is a name that a user or a box has chosen."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hopd.api.vocabulary import State
from hopd.fleet.accounts.audit import Audit
from hopd.fleet.accounts.principal import Action, Operations, Principal, operation
from hopd.store.layout import Layout
from hopd.store.queries import Store


@dataclass(frozen=True)
class Metric:
    name: str
    meaning: str
    rows: Sequence[Sequence[Any]]
    """The samples. Each row holds the labels' values, and then the number."""
    labels: tuple[str, ...] = ()


@dataclass
class Metrics(Operations):
    _store: Store
    _layout: Layout
    _audit: Audit

    @operation(Action.MONITOR)
    async def gather(self, who: Principal) -> list[Metric]:
        totals = await self._store.reports.totals()
        actions = [(*labels, count) for labels, count in self._audit.counts.items()]
        boxes = [(state, totals.boxes_by_state.get(state, 0)) for state in State]
        return [
            Metric("boxes", "Boxes", boxes, ("state",)),
            Metric("runs", "Runs on record", list(totals.runs_by_outcome.items()), ("outcome",)),
            Metric("open_asks", "Questions that wait", [[totals.open_asks]]),
            Metric("waiting_notices", "Notices that wait for a webhook", [[totals.waiting_notices]]),
            Metric("cost_usd", "Priced model use of the boxes on record", [[totals.cost_usd]]),
            Metric("users", "Users who may log in", [[totals.users]]),
            Metric("disk_free_bytes", "Free on the state folder's disk", [[shutil.disk_usage(self._layout.root).free]]),
            Metric("actions_total", "Audited actions", actions, ("door", "outcome")),
        ]
