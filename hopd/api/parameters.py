"""Reads the fields of a request, and their marks, in the form that the interfaces need."""

from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar, get_origin

from pydantic.fields import FieldInfo

from hopd.api.fields import Argument, Door, FromStdin, Only, Request, ShortFlag

Mark = TypeVar("Mark")


@dataclass(frozen=True)
class Parameter:
    field_name: str
    key: str
    """Its name in a task file and in the HTTP API."""
    help: str
    annotation: Any
    is_required: bool
    doors: frozenset[Door]
    argument: Argument | None
    short_flag: ShortFlag | None
    from_stdin: FromStdin | None

    @property
    def is_switch(self) -> bool:
        return self.annotation is bool

    @property
    def is_always_on_stdin(self) -> bool:
        return self.from_stdin is not None and not self.from_stdin.with_option

    @property
    def gives_way(self) -> bool:
        """Whether it is an argument that an option can take the place of."""
        return self.argument is not None and bool(self.argument.gives_way_to)

    @property
    def is_list(self) -> bool:
        return get_origin(self.annotation) is list

    @property
    def flags(self) -> list[str]:
        """Returns its spellings as an option of the command line, of which an argument has none."""
        if self.argument or self.from_stdin:
            return []
        flags = ["--" + self.key.replace("_", "-")]
        if self.short_flag:
            flags.append(self.short_flag.flag)
        return flags

    def name_in(self, door: Door) -> str:
        """Returns what the users of that door call it."""
        if door is Door.HTTP:
            return self.key
        if door is not Door.CLI:
            return self.field_name
        if self.from_stdin:
            return self.from_stdin.what
        if self.argument:
            return self.argument.shown_as or self.key.upper()
        return self.flags[0]


@cache
def parameters_of(request: type[Request], door: Door) -> list[Parameter]:
    """Returns those that the door offers, in the order of the request's fields."""
    parameters = [_parameter(name, field) for name, field in request.model_fields.items()]
    return [parameter for parameter in parameters if door in parameter.doors]


def _parameter(name: str, field: FieldInfo) -> Parameter:
    only = _mark(field, Only)
    return Parameter(
        field_name=name,
        key=str(field.validation_alias or name),
        help=" ".join((field.description or "").split()),
        annotation=field.annotation,
        is_required=field.is_required(),
        doors=only.doors if only else frozenset(Door),
        argument=_mark(field, Argument),
        short_flag=_mark(field, ShortFlag),
        from_stdin=_mark(field, FromStdin),
    )


def _mark(field: FieldInfo, kind: type[Mark]) -> Mark | None:
    return next((mark for mark in field.metadata if isinstance(mark, kind)), None)
