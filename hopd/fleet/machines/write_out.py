"""Puts on the host's disk what a box has written, so that a power cut cannot undo what is about to be acknowledged."""

from box_guest.protocol.streams import LinkLostError
from hopd.core.errors import UnavailableError
from hopd.fleet.machines.exec import capture_on
from hopd.fleet.machines.running_machine import RunningMachine

# Only the root file system is synced. In a container, a plain sync would wait for all of the host's disks.
_SYNC = ["sync", "-f", "/"]


async def write_out(machine: RunningMachine) -> None:
    """Flushes the box's own disk, and its /wrk, to the host's disk."""
    try:
        link = await machine.wait_for_link()
        synced = await capture_on(link, _SYNC)
    except LinkLostError:
        raise await machine.explain_loss() from None
    if synced.status != 0:
        raise UnavailableError(
            f"{machine.box.name} could not write its files to the disk, so a power cut might lose them",
            "check that its disk has room, and that its sync command works",
            detail=synced.errors,
        )
    await machine.drive.write_out()
