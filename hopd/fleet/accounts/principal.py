"""Who is calling, and what they may do. Every fleet operation takes a principal, and `@operation` checks it.

A scope lists what is allowed, never what is not, so a new action is denied to every scope that does not name it.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from hopd.errors import NotFoundError, RefusedError
from hopd.store.queries.base import BoxFilter
from hopd.store.records import NOBODY, Box, Surface, User

P = ParamSpec("P")
R = TypeVar("R")
S = TypeVar("S")


class Action(Enum):
    """Each value completes the refusal "this credential may not …"."""

    FIND = "look up boxes"
    READ = "read about boxes and their work"
    CREATE = "make boxes or snapshots"
    MANAGE = "change or remove boxes or snapshots"
    WORK = "start or stop work"
    EXECUTE = "run commands in boxes"
    OPEN_APP = "open exposed ports"
    ANSWER = "answer questions"
    PUBLISH = "publish surfaces, or read their events"
    ACCOUNT = "manage the account"
    ADMINISTER = "administer the daemon"
    BACK_UP = "read every user's disks"
    GUEST = "speak for a box"


@dataclass(frozen=True)
class Scope:
    actions: frozenset[Action]
    box_id: str | None = None
    """The one box that it reaches. With None, it reaches all of its user's."""


USER = Scope(
    frozenset(
        Action[it]
        for it in ["FIND", "READ", "CREATE", "MANAGE", "WORK", "EXECUTE", "OPEN_APP", "ANSWER", "PUBLISH", "ACCOUNT"]
    )
)
ADMIN = Scope(USER.actions | {Action.ADMINISTER})


def attach_scope(box_id: str) -> Scope:
    return Scope(frozenset({Action.FIND, Action.EXECUTE, Action.OPEN_APP}), box_id)


@dataclass(frozen=True)
class Principal:
    user_id: int
    name: str
    scope: Scope
    key: str | None = None
    """The fingerprint of the SSH key that it logged in with, or that its token or cookie was issued to."""

    @classmethod
    def of_user(cls, user: User, key: str | None, scope: Scope | None = None) -> "Principal":
        return cls(user.id, user.name, scope or (ADMIN if user.admin else USER), key)

    @classmethod
    def of_box(cls, box: Box) -> "Principal":
        """For the calls that a box makes over its link."""
        return cls(box.user_id, box.name, Scope(frozenset({Action.GUEST, Action.PUBLISH}), box.id))

    @property
    def boxes(self) -> BoxFilter:
        """The boxes that it reaches, for a query."""
        return BoxFilter(self.user_id, self.scope.box_id)

    def may(self, action: Action) -> bool:
        return action in self.scope.actions

    def require(self, action: Action) -> None:
        if self.may(action):
            return
        if action is Action.ADMINISTER:
            raise RefusedError("only an admin may do that", "ask one")
        raise RefusedError(f"this credential may not {action.value}", "use your SSH key, or a token from token new")

    def reaches(self, thing: Box | Surface) -> bool:
        box_id = thing.id if isinstance(thing, Box) else thing.box_id
        return thing.user_id == self.user_id and self.scope.box_id in (None, box_id)


OPERATOR = Principal(NOBODY, "(operator)", Scope(frozenset({Action.ADMINISTER, Action.BACK_UP})))
"""Whoever runs the `hopd` command on the daemon's host."""


def operation(
    *actions: Action,
) -> Callable[[Callable[Concatenate[S, Principal, P], R]], Callable[Concatenate[S, Principal, P], R]]:
    """Refuses the call unless the principal may do all of the actions, and reaches each box and surface passed."""

    def decorate(method: Callable[Concatenate[S, Principal, P], R]) -> Callable[Concatenate[S, Principal, P], R]:
        @wraps(method)
        def checked(self: S, who: Principal, /, *args: P.args, **kwargs: P.kwargs) -> R:
            for action in actions:
                who.require(action)
            for argument in (*args, *kwargs.values()):
                for thing in argument if isinstance(argument, list) else [argument]:
                    if isinstance(thing, Box | Surface) and not who.reaches(thing):
                        raise NotFoundError(f"there is no such {type(thing).__name__.lower()}", "ps lists your boxes")
            return method(self, who, *args, **kwargs)

        cast(Any, checked).actions = actions
        return checked

    return decorate


class Operations:
    """A part of the fleet that doors may call. Defining one with an unchecked public method fails at import."""

    def __init_subclass__(cls) -> None:
        for name, member in vars(cls).items():
            if inspect.isfunction(member) and not name.startswith("_") and not getattr(member, "actions", None):
                raise TypeError(f"{cls.__name__}.{name} needs @operation, with the actions that it takes")
