"""Correcting a run: messages, attachments, steps, rewinding, and moving a conversation."""

from typing import Annotated, Literal

from pydantic import Field

from hopd.api.fields import MIB, Argument, Binary, BoxName, Content, Count, Door, FromStdin, Only, Reply, Request, Text

MAX_ATTACHMENT = 25 * MIB
MAX_SESSION_FILE = 32 * MIB


class WithAnAttachment(Request):
    attach: str | None = None
    """Give the agent a file, under this name. The command line reads it from stdin."""
    attachment: Annotated[Binary | None, FromStdin("the attachment", MAX_ATTACHMENT, with_option="attach")] = None
    """That file's content. JSON has it in base64."""


class WithAConversation(Request):
    conversation: Annotated[bool, Only(Door.CLI)] = False
    """Go on from a session file of Claude Code, which is read from stdin."""
    session_file: Annotated[
        Content | None, FromStdin("the session file", MAX_SESSION_FILE, with_option="conversation")
    ] = None
    """The content of a session file of Claude Code, to go on from."""


class Say(WithAnAttachment):
    """Give a working agent a message"""

    box: BoxName
    now: bool = False
    """Interrupt the command that it is running."""
    text: Annotated[Text, Argument("TEXT", "the message", is_free_text=True, may_look_like_an_option=True)]
    """What to tell the agent. If it has finished, this is a follow-up."""


class Said(Reply):
    box: str
    delivery: Literal["given", "waiting", "follow-up"]
    """Whether the working agent has the message, or will have it next, or had finished and now goes on with it."""


class ListSteps(Request):
    """List a task's tool calls, and what each changed"""

    box: BoxName


class ToolCallView(Reply):
    number: int
    tool: str
    subject: str
    files: list[str] | None
    """The first 100 files that the call changed. It is null if the work was not recorded after it."""
    file_count: int


class Rewind(Request):
    """Go on from just after one of a task's steps"""

    box: BoxName
    step: Annotated[Count, Argument()]
    """A step's number. Step 0 is the start."""
    name: Annotated[str | None, Field(validation_alias="as")] = None
    """Make a new task of this name, and leave the original as it is."""
    text: Annotated[Text | None, Argument("TEXT", "the message", is_free_text=True)] = None
    """What to tell the agent there."""


class ReadConversation(Request):
    """Print the agent's session file"""

    box: BoxName


class SessionFile(Reply):
    conversation: str
    """The id by which the agent resumes it."""
    content: str
