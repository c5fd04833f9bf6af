"""Rides out an outage of the model's API for a run, whose agent would give up within minutes."""

from dataclasses import dataclass

import anyio

from box_guest.protocol.durations import format_duration
from hopd.egress.dialects.dialect import Refusal
from hopd.fleet.base.clock import Clock
from hopd.fleet.boxes.activity import Activities
from hopd.store.queries import Store
from hopd.store.records import Box

RIDDEN_OUT_FOR = 3600
_LONGEST_PAUSE = 30


@dataclass
class Outages:
    _store: Store
    _activity: Activities
    _clock: Clock

    def __post_init__(self) -> None:
        self._refusals: dict[str, Refusal] = {}

    def take_refusal(self, run_id: str) -> Refusal | None:
        """Returns how the API refused the last request of a run that has ended, if it did."""
        return self._refusals.pop(run_id, None)

    async def api_failed(self, box: Box, run_id: str, trouble: str) -> float | None:
        """Returns the seconds to wait before trying the API again, or None if the agent is to be told of the failure.

        The agent is told of the first failure, so that its transcript says why it has gone quiet.
        """
        under_way = [run.id for run in await self._store.runs.under_way(box.id)]
        if run_id not in under_way:
            return None
        activity = self._activity[box.id]
        now = anyio.current_time()
        outages = {run: since for run, since in (activity.outages or {}).items() if run in under_way}
        is_first = run_id not in outages
        if is_first:
            outages[run_id] = now
        activity.outages = outages
        lasted = now - outages[run_id]
        if lasted > RIDDEN_OUT_FOR:
            return None
        left = format_duration(RIDDEN_OUT_FOR - lasted // 60 * 60)
        note = f"the model's API is {trouble}; retrying for up to {left}"
        await self._store.boxes.set_note(box.id, note, self._clock(), is_of_an_outage=True)
        return None if is_first else min(_LONGEST_PAUSE, max(1, lasted / 4))

    async def api_answered(self, box: Box, run_id: str, refusal: Refusal | None) -> None:
        """Ends the run's outage, and clears the box's note of it, which an earlier daemon may have left.

        A refusal is kept until the API next answers, since the agent's own account of it is only words.
        """
        if refusal is None:
            self._refusals.pop(run_id, None)
        elif any(run.id == run_id for run in await self._store.runs.under_way(box.id)):
            self._refusals[run_id] = refusal
        activity = self._activity[box.id]
        if activity.outages is None or run_id in activity.outages:
            activity.outages = {run: since for run, since in (activity.outages or {}).items() if run != run_id}
            await self._store.boxes.clear_outage_note(box.id)
