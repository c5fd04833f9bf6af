"""The records of what an owner sends to an agent besides its prompts."""

from typing import Literal

from hopd.store.records import Record


class Message(Record):
    """A text or an attachment, or both. Each goes to exactly one run."""

    table = "messages"
    id: str
    box_id: str
    text: str = ""
    """The text with its secrets masked. It is empty once it has become an attempt's prompt."""
    sealed_text: bytes | None = None
    interrupts: bool = False
    attachment: str | None = None
    """The name of the file that comes with it."""
    size: int = 0
    media_type: str | None = None
    """The attachment's type, if it is an image that a model can see."""
    is_part_of_the_task: bool = False
    """Whether it came with the task, and so is given again whenever the task begins anew."""
    state: Literal["waiting", "told", "held", "delivered"]
    """A `told` message has been written to a working agent, which has not yet taken it.

    A `waiting` one leads to another run if none takes it. A `held` one goes to the next run, whenever that is.
    """
    run_id: str | None = None
    """The run that has it, or is being given it."""
