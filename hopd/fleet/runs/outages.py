"""Rides out an outage of the model's API for a run, whose agent would give up within minutes."""

from dataclasses import dataclass

import anyio

from box_guest.protocol.durations import format_duration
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

    async def api_failed(self, box: Box, run_id: str, trouble: str) -> float | None:
        """Returns the seconds to wait before another attempt. With None, the agent is to be told of the failure.

        It is told of the first, so that its transcript says why it has gone quiet.
        """
        under_way = [run.id for run in await self._store.runs.under_way(box.id)]
        if run_id not in under_way:
            return None
        activity, now = self._activity[box.id], anyio.current_time()
        began = activity.outages = {key: at for key, at in (activity.outages or {}).items() if key in under_way}
        is_first, lasted = run_id not in began, now - began.setdefault(run_id, now)
        if lasted > RIDDEN_OUT_FOR:
            return None
        left = format_duration(RIDDEN_OUT_FOR - lasted // 60 * 60)
        note = f"the model's API is {trouble}; retrying for up to {left}"
        await self._store.boxes.set_note(box.id, note, self._clock(), is_of_an_outage=True)
        return None if is_first else min(_LONGEST_PAUSE, max(1, lasted / 4))

    async def api_answered(self, box: Box, run_id: str) -> None:
        activity = self._activity[box.id]
        if activity.outages is None or run_id in activity.outages:
            activity.outages = {key: at for key, at in (activity.outages or {}).items() if key != run_id}
            await self._store.boxes.clear_outage_note(box.id)
