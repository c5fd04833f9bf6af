"""Decides when an agent that has given its result, but has not exited, has nothing left to wait for."""

from collections.abc import Callable

import anyio

from hopd.fleet.guards.auto_suspend import BUSY_CPU
from hopd.fleet.machines.manager import Machines
from hopd.store.queries import Store
from hopd.store.records import Box, Run

_STEP = 10
_QUIET_STEPS = {"": 1, "commands": 3}
"""How many steps it is given, by what it has in the background. Subagents are waited for."""


async def wait_until_finished(store: Store, machines: Machines, box: Box, run: Callable[[], Run]) -> None:
    """`run` gives the run's latest record, which is a new object after each thing that the agent reports.

    A background command that uses the CPU or waits for an answer is waited for, since the agent goes on when it ends.
    A quiet one is taken for a server, which would never end.
    """
    quiet, cpu = 0, None
    while True:
        before = run()
        await anyio.sleep(_STEP)
        it, running = run(), machines.running.get(box.id)
        is_quiet = it is before and it.reported_ok is not None and it.background in _QUIET_STEPS
        if it.background == "commands" and it.reported_ok is not None:
            load, earlier = await running.measure() if running else None, cpu
            cpu = load and load.cpu
            is_busy = cpu is not None and earlier is not None and abs(cpu - earlier) > BUSY_CPU * _STEP
            is_quiet &= not is_busy and not await store.asks.run_has_open(it.id)
        quiet = quiet + 1 if is_quiet and run() is it else 0
        if quiet and quiet >= _QUIET_STEPS[it.background]:
            return
