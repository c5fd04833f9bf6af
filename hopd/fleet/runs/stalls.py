"""Tells the owner of a run that has gone silent, so that it does not hang until morning."""

from dataclasses import dataclass

import anyio

from box_guest.protocol.durations import duration_in_words
from hopd.api.vocabulary import Status
from hopd.fleet.boxes.activity import Activities
from hopd.fleet.inbox.notifications import Notifier
from hopd.fleet.machines.manager import Machines
from hopd.fleet.runs.service import Runs
from hopd.store.queries import Store
from hopd.store.records import Box, Run

_LONGEST_STEP = 20


@dataclass
class StallWatch:
    _store: Store
    _machines: Machines
    _activity: Activities
    _runs: Runs
    _notifier: Notifier

    async def watch(self, box: Box, run: Run, patience: float) -> None:
        """Marks the run as stalled whenever it has been silent for `patience` seconds. Runs until it is cancelled.

        Time that the box spends asleep, or waiting for its model or its owner, does not count.
        """
        began = anyio.current_time()
        excused_until = began
        while True:
            await anyio.sleep(min(_LONGEST_STEP, patience / 4))
            activity = self._activity[box.id]
            now = anyio.current_time()
            is_waiting = activity.under_way["model request"] or await self._store.asks.any_open(box.id)
            if is_waiting or box.id not in self._machines.running:
                excused_until = now
            last_sign = max(excused_until, activity.last_model_request, self._runs.last_output(run))
            # A new daemon has seen no sign of life yet, which is no reason to take back what the last one said.
            was_stalled = bool(run.stalled)
            is_stalled = now - last_sign >= patience or (was_stalled and last_sign <= began)
            if is_stalled != was_stalled:
                news = f"no output or model request for {duration_in_words(patience)}; see log {box.name}, or stop it"
                async with self._store.transaction():
                    run = await self._store.runs.update(run.id, stalled=news if is_stalled else "") or run
                    if is_stalled:
                        await self._notifier.notify(box, Status.NEEDS_YOU, news)
