"""What a new task is given besides its text: an attachment, or a conversation to go on from."""

from dataclasses import dataclass

from hopd.api.fields import MIB
from hopd.core.errors import OptionError, UsageError
from hopd.fleet.runs.mail import Mail
from hopd.fleet.saves.moved_conversations import AFTER_A_MOVE, MovedConversation
from hopd.fleet.saves.seeds import SeedFiles, Seeds
from hopd.fleet.saves.timeline import as_if_nothing_changed
from hopd.fleet.tasks.task_options import DelegationRequest
from hopd.store.queries import Store
from hopd.store.records import Box
from hopd.store.task_records import Seed

_MOST_IN_ONE_COMMAND = 100 * MIB


def check_enclosures(requests: list[DelegationRequest]) -> None:
    size = 0
    for request in requests:
        if not request.agent and (request.attachment or request.session_file is not None):
            raise OptionError("attach" if request.attachment else "conversation", "is for an agent", "add --agent")
        size += request.copies * (
            len(request.session_file or b"") + len(request.attachment.content if request.attachment else b"")
        )
    if size > _MOST_IN_ONE_COMMAND:
        problem = f"each task gets a copy of the file, and that comes to over {_MOST_IN_ONE_COMMAND // MIB} MiB"
        raise UsageError(problem, "hand out fewer at a time")


@dataclass
class Enclosures:
    _store: Store
    _mail: Mail
    _seeds: Seeds

    async def record(self, box: Box, request: DelegationRequest, moved: MovedConversation | None) -> None:
        """Call this in the transaction that stores the task."""
        if request.attachment:
            await self._mail.post(box, "", request.attachment, state="held", is_part_of_the_task=True)
        if moved:
            await self._store.delegations.set_beginning(box.id, Seed(conversation=moved.id, notice=AFTER_A_MOVE))
            await self._seeds.write(box, 1, SeedFiles(moved.tar, as_if_nothing_changed(moved.calls)))
