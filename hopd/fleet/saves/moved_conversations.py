"""Checks a session file that a user brings, and readies it for a box."""

import uuid
from dataclasses import dataclass

import anyio

from box_guest.agents import load_adapter
from box_guest.agents.adapter import Call, Steering
from box_guest.protocol.failure import CommandError
from box_guest.protocol.text import decode
from hopd.api.fields import MIB
from hopd.api.steering import MAX_SESSION_FILE
from hopd.core.errors import RefusedError, UsageError
from hopd.core.limits import has_too_many_parts
from hopd.fleet.saves.home_tars import tar_of_one

AFTER_A_MOVE = (
    "This conversation has been moved here from another machine. Its earlier paths may not exist here, and what it "
    "changed there has not come along unless it was pushed. Look before you rely on either."
)


@dataclass(frozen=True)
class MovedConversation:
    id: str
    tar: bytes
    calls: list[Call]


def steering_of(agent: str, what_it_cannot: str) -> Steering:
    steering = load_adapter(agent).steering
    if steering is None:
        raise RefusedError(f"hopd cannot {what_it_cannot} of {agent}", "that works with --agent-cli claude-code")
    return steering


async def moved_conversation(agent: str, content: bytes) -> MovedConversation:
    """The conversation gets a new id, so that it cannot replace one which the box already has."""
    steering = steering_of(agent, "go on from a session file")
    if len(content) > MAX_SESSION_FILE or has_too_many_parts(content):
        problem = f"a session file is at most {MAX_SESSION_FILE // MIB} MiB"
        raise UsageError(problem, "start a task from the agent's summary instead", field="session_file")
    conversation = str(uuid.uuid4())

    def move() -> MovedConversation:
        path, session = steering.moved(decode(content), conversation)
        return MovedConversation(conversation, tar_of_one(path, session), list(steering.calls_in(session)))

    try:
        return await anyio.to_thread.run_sync(move)
    except CommandError as error:
        raise UsageError(error.message, error.hint, field="session_file") from None
