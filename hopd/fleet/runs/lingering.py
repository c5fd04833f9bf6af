"""Decides when an agent that has given its result, but has not exited, has nothing left to wait for."""

from collections.abc import Callable

import anyio

from hopd.fleet.guards.auto_suspend import BUSY_CPU
from hopd.fleet.machines.manager import Machines
from hopd.store.queries import Store
from hopd.store.records import Box, Run

_STEP = 10
_QUIET_STEPS = {"": 1, "commands": 3}
"""How many steps in a row an agent must be quiet for, by what it has in the background.

Subagents have no entry, because they are always waited for.
"""


async def wait_until_finished(store: Store, machines: Machines, box: Box, latest_run: Callable[[], Run]) -> None:
    """Returns once the agent has given its result and has then been quiet for long enough.

    `latest_run` gives the run's latest record, which is a new object after each thing that the agent reports.

    A background command that uses the CPU or waits for an answer is waited for, since the agent goes on when it ends.
    A quiet one is taken for a server, which would never end.
    """
    quiet_steps = 0
    cpu: float | None = None
    while True:
        run_before = latest_run()
        await anyio.sleep(_STEP)
        run = latest_run()
        running = machines.running.get(box.id)
        has_reported = run.reported_ok is not None
        is_quiet = run is run_before and has_reported and run.background in _QUIET_STEPS
        if run.background == "commands" and has_reported:
            load = await running.measure() if running else None
            cpu_before = cpu
            cpu = load.cpu if load else None
            is_busy = cpu is not None and cpu_before is not None and abs(cpu - cpu_before) > BUSY_CPU * _STEP
            if is_busy or await store.asks.run_has_open(run.id):
                is_quiet = False
        if is_quiet and latest_run() is run:
            quiet_steps += 1
            if quiet_steps >= _QUIET_STEPS[run.background]:
                return
        else:
            quiet_steps = 0
