"""The shape of a row in the table of operations."""

import inspect
from dataclasses import KW_ONLY, dataclass
from enum import Enum
from typing import Any

from hopd.api.fields import Request


class Effect(Enum):
    """What an operation does. An MCP client uses this to decide which calls need its user's approval."""

    READS = "reads"
    """The operation changes nothing, and is in the audit log only if it is refused."""
    ADDS = "adds"
    """The operation makes or starts something, and removes nothing."""
    MAY_DESTROY = "may destroy"


@dataclass(frozen=True)
class Tool:
    """How MCP offers an operation."""

    name: str
    advice: str = ""
    """What a model is told after the operation's help, such as which tool to call next."""
    quotes_boxes: bool = False
    """Whether the result can hold a box's own words, and so is followed by a warning that it is untrusted."""


@dataclass(frozen=True)
class Operation:
    name: str
    """The command's words, such as "secret set"."""
    request: type[Request]
    reply: Any
    """The type of the reply. An operation that follows something sends many."""
    effect: Effect
    route: str = ""
    """Its method and path in the HTTP API. A name in braces is a field of the request."""
    _: KW_ONLY
    route_for_many: str = ""
    """A second route, with no box in its path, for an operation that takes a list of boxes or labels."""
    tool: Tool | None = None
    is_command: bool = True
    """Whether the command line offers it."""
    takes_a_tar: bool = False
    """Whether a tar comes after the request: on stdin, or as the HTTP request's body."""
    always_streams: bool = False
    """Whether it sends replies until its client leaves. The others do that only if `follow` is set."""
    prints_progress: bool = False
    """Whether it passes on a build's output. A door that cannot show that as it comes adds its end to an error."""

    @property
    def help(self) -> str:
        return inspect.cleandoc(self.request.__doc__ or "")

    @property
    def is_read_only(self) -> bool:
        return self.effect is Effect.READS
