"""What requests and replies are built from: their base classes, the types of their fields, and marks on a field.

A request's field is an option of every interface at once, and its docstring is its help. MCP and the SDK call it by
the field's name. The command line, the task file and the HTTP API call it by its `validation_alias` if it has one.
"""

import base64
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

KIB = 1024
MIB = 1024 * KIB
LONGEST_VALUE = 16 * KIB
"""The limit of any string in a request whose field sets no other."""
LONGEST_TEXT = MIB
LONGEST_COMMAND = 128 * KIB
MOST_NAMES = 2500
MOST_VALUES = 200


class Door(StrEnum):
    """An interface through which operations are called. The audit log records its value."""

    CLI = "ssh"
    SDK = "sdk"
    HTTP = "api"
    MCP = "mcp"
    DASHBOARD = "web"


class Request(BaseModel):
    """The arguments of one operation. A subclass's docstring is the operation's help."""

    model_config = ConfigDict(
        extra="forbid",
        validate_by_name=True,
        str_max_length=LONGEST_VALUE,
        ser_json_bytes="base64",
        use_attribute_docstrings=True,
        defer_build=True,
    )


class Reply(BaseModel):
    """What an operation answers. Its field names are the JSON of every interface."""

    model_config = ConfigDict(
        use_attribute_docstrings=True, json_schema_serialization_defaults_required=True, defer_build=True
    )


@dataclass(frozen=True)
class Argument:
    """Marks a field that the command line takes by position, and not as an option."""

    shown_as: str = ""
    """Its name in a usage line, if that is not the field's name in capitals."""
    from_stdin_as: str = ""
    """If set, a value of `-` is read from stdin. These words then name it in a prompt or an error."""
    is_free_text: bool = False
    """It takes the whole rest of the line, spaces included."""
    may_look_like_an_option: bool = False
    """An answer or a reply may begin with anything, so an unknown option there is taken for text."""
    gives_way_to: str = ""
    """The key of an option that takes this argument's place. Without that option, the argument is required."""


@dataclass(frozen=True)
class ShortFlag:
    """Gives an option a second spelling on the command line, such as -w."""

    flag: str


@dataclass(frozen=True)
class FromStdin:
    """Marks a file's content. The command line and the SDK send it on stdin, and the others as a JSON string."""

    what: str
    limit: int
    with_option: str = ""
    """If set, the command line reads the file only when that option is given, and the SDK sends it as JSON."""


class Only:
    """Marks a field that the other doors neither show nor accept."""

    def __init__(self, *doors: Door) -> None:
        self.doors = frozenset(doors)


NOT_OVER_MCP = Only(Door.CLI, Door.SDK, Door.HTTP)


def _number_as_text(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.9f}".rstrip("0").rstrip(".")
    if isinstance(value, int) and not isinstance(value, bool):
        return str(value)
    return value


def _as_list(value: object) -> object:
    if value is None:
        return []
    return [value] if isinstance(value, str) else value


def _joined_by_commas(value: object) -> object:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return ",".join(value)
    return value


def _as_pairs(value: object) -> object:
    if not isinstance(value, dict):
        return _as_list(value)
    if len(value) > MOST_VALUES:
        raise ValueError(f"there may be {MOST_VALUES} pairs")
    return [_pair(key, item) for key, item in value.items()]


def _pair(key: str, value: object) -> str:
    if "=" in key:
        raise ValueError("a key cannot have = in it")
    if isinstance(value, bool):
        return f"{key}={str(value).lower()}"
    if isinstance(value, str | int | float):
        return f"{key}={value}"
    raise ValueError("each value must be text, a number, true or false")


def _as_one_script(value: object) -> object:
    if not (isinstance(value, list) and value and all(isinstance(item, str) for item in value)):
        return value
    # A shell goes on after `a && b` fails at `a`, even under `set -e`. The subshell makes that a failure of its own.
    earlier = [f"{command}\n(exit $?)" if "&&" in command else command for command in value[:-1]]
    return "\n".join([*earlier, value[-1]])


def _as_bytes(value: object) -> object:
    return value.encode() if isinstance(value, str) else value


def _from_base64(value: object) -> object:
    return base64.b64decode("".join(value.split()), validate=True) if isinstance(value, str) else value


# Each type below accepts what people naturally write, and gives the daemon one form of it.

Amount = Annotated[str | None, BeforeValidator(_number_as_text, json_schema_input_type=str | float | None)]
"""Seconds or dollars, as a number or as text such as 10m or $5."""
Names = Annotated[
    list[str], Field(max_length=MOST_NAMES), BeforeValidator(_as_list, json_schema_input_type=list[str] | str | None)
]
"""One name, or a list of them."""
Numbers = Annotated[
    list[int], Field(max_length=MOST_VALUES), BeforeValidator(_as_list, json_schema_input_type=list[int] | None)
]
CommaList = Annotated[str | None, BeforeValidator(_joined_by_commas, json_schema_input_type=str | list[str] | None)]
"""Names that are joined by commas, or a list of them."""
Pairs = Annotated[
    list[str],
    Field(max_length=MOST_VALUES),
    BeforeValidator(_as_pairs, json_schema_input_type=dict[str, str | float | bool] | list[str] | str | None),
]
"""A table, or one or more strings of the form KEY=VALUE."""
Content = Annotated[bytes, BeforeValidator(_as_bytes, json_schema_input_type=str)]
"""The content of a text file. It stays in bytes, since what reads it also works out its encoding."""
Binary = Annotated[bytes, BeforeValidator(_from_base64, json_schema_input_type=str)]
"""The content of any file, which JSON has in base64."""
Text = Annotated[str, Field(max_length=LONGEST_TEXT)]
Command = Annotated[str, Field(max_length=LONGEST_COMMAND)]
OrSeveral = BeforeValidator(_as_one_script, json_schema_input_type=str | list[str] | None)
"""Lets a shell command be given as a list of commands, which run in turn until one fails."""
Count = Annotated[int, Field(ge=0, lt=2**62)]

# These fields mean the same in many requests.

Labels = Annotated[Pairs, Field(validation_alias="label")]
Workspace = Annotated[str | None, ShortFlag("-w")]
BoxName = Annotated[str, Argument(), Field(description="A box's name or id.")]
BoxUnlessLabelled = Annotated[str | None, Argument(gives_way_to="label"), Field(description="A box's name or id.")]
InPlaceOfAName = Annotated[Labels, Field(description="In place of a name: the boxes with this KEY=VALUE.")]
AttemptNumber = Annotated[Count | None, Field(description="An earlier attempt's number, as show lists them.")]
Follow = Annotated[bool, ShortFlag("-f"), Field(description="Keep sending more as it comes.")]
FirstEvent = Annotated[Count, Field(validation_alias="from", description="The seq of the first event to send.")]
TimeZone = Annotated[str | None, Field(description="A zone such as Europe/Berlin. By default, the host's.")]


class Selection(Request):
    """Chooses boxes by their names, or else by their labels."""

    box: Annotated[Names, Argument()] = []
    """Names or ids."""
    labels: Labels = []
    """In place of names: the boxes with this KEY=VALUE."""


class Removed(Reply):
    removed: list[str]


class Problem(Reply):
    """Why an operation failed."""

    code: str
    """One of usage, not_found, refused, unavailable, timed_out and failed."""
    message: str
    hint: str
    """The next step, for a person to read."""
    field: str | None
    """The field of the request that is at fault, if one is."""
    cause: str | None
    """Tells apart failures with the same code: name_taken, not_permitted or key_reused."""
    detail: str | None
    """Evidence, such as the end of a build's output."""


class Failure(Reply):
    error: Problem
