"""Who is calling, and what they may do. Every fleet operation takes a principal, and `@operation` checks it.

A scope lists what is allowed, never what is not, so a new action is denied to every scope that does not name it.
"""

import inspect
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from hopd.core.errors import NotFoundError, NotPermittedError
from hopd.store.queries.base import BoxFilter
from hopd.store.records import BUILDER, NOBODY, Box, Snapshot, Surface, Token, User

P = ParamSpec("P")
R = TypeVar("R")
S = TypeVar("S")


class Action(Enum):
    """Something that a scope can allow. Each value completes the refusal "this credential may not …"."""

    FIND = "look up boxes"
    READ = "read about boxes and their work"
    CREATE = "make boxes"
    MANAGE = "change or remove boxes"
    PURGE = "delete boxes for good"
    OVERRIDE = "push what a secret or a hook holds back"
    SNAPSHOT = "make, use or remove snapshots"
    WORK = "start or stop work"
    EXECUTE = "run commands in boxes"
    OPEN_APP = "open exposed ports"
    ANSWER = "answer questions"
    APPROVE = "answer the daemon's own questions"
    PUBLISH = "publish surfaces, or read their events"
    ACCOUNT = "manage the account"
    MONITOR = "read the daemon's metrics"
    ADMINISTER = "administer the daemon"
    BACK_UP = "read every user's disks"
    GUEST = "speak for a box"


_LOOKING = frozenset({Action.FIND, Action.READ})
_RUNNING_CHILDREN = _LOOKING | {Action.CREATE, Action.MANAGE, Action.WORK, Action.EXECUTE, Action.ANSWER}
_RUNNING_BOXES = _RUNNING_CHILDREN | {Action.SNAPSHOT, Action.OPEN_APP, Action.APPROVE, Action.PUBLISH}


@dataclass(frozen=True)
class Scope:
    """The actions that a principal may take, and the boxes that it may take them on.

    A scope reaches those of its user's boxes that match every field which is set. Boxes made under it match them too.
    """

    actions: frozenset[Action]
    box_id: str | None = None
    workspace: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    parent_id: str | None = None

    @property
    def is_whole_fleet(self) -> bool:
        """Whether the scope reaches all of its user's boxes."""
        return self == Scope(self.actions)

    def own_key(self, key: str) -> str:
        """Returns a task's or a sandbox's key with a prefix for this scope, so that two scopes can use the same key."""
        if self.parent_id:
            prefix = self.parent_id
        elif self.workspace:
            prefix = json.dumps([self.workspace, self.labels], sort_keys=True)
        else:
            return key
        return f"{prefix}\x1f{key}"


USER = Scope(_RUNNING_BOXES | {Action.ACCOUNT, Action.PURGE, Action.OVERRIDE})
ADMIN = Scope(USER.actions | {Action.MONITOR, Action.ADMINISTER})


def attach_scope(box_id: str) -> Scope:
    """Returns the scope of an `attach` token, which can run commands in one box and open its exposed ports."""
    return Scope(frozenset({Action.FIND, Action.EXECUTE, Action.OPEN_APP}), box_id)


def token_scope(user: User, token: Token) -> Scope:
    """Returns what a token allows.

    A token with any limit cannot manage the account, because it could then make a token or a schedule with no limits.
    """
    if token.box_id:
        return attach_scope(token.box_id)
    if not (token.workspace or token.read_only or token.expires_at):
        return ADMIN if user.admin else USER
    actions = _LOOKING if token.read_only else _RUNNING_BOXES
    if user.admin and not token.workspace:
        actions = actions | {Action.MONITOR}
    return Scope(actions, workspace=token.workspace, labels=token.labels)


@dataclass(frozen=True)
class Principal:
    user_id: int
    name: str
    scope: Scope
    key: str | None = None
    """The fingerprint of the SSH key that the caller logged in with, or that its token or cookie was issued to.

    For a box that manages its children, this is "box:NAME".
    """
    token: str | None = field(default=None, compare=False)
    """The digest of the token that the caller presented, if any."""
    tokens: tuple[str, ...] = field(default=(), compare=False)
    """The names of the tokens whose spending caps cover the work that the caller starts.

    They are its own token and that one's makers. For a box, they are those that the box itself counts against.
    """

    @classmethod
    def of_user(cls, user: User, key: str | None) -> "Principal":
        return cls(user.id, user.name, ADMIN if user.admin else USER, key)

    @classmethod
    def of_token(cls, user: User, token: Token) -> "Principal":
        tokens = tuple(sorted({token.name, *token.made_by}))
        return cls(user.id, user.name, token_scope(user, token), token.fingerprint, token.digest, tokens)

    @classmethod
    def of_box(cls, box: Box) -> "Principal":
        """Returns the principal for the calls that a box makes about itself."""
        return cls(box.user_id, box.name, Scope(frozenset({Action.GUEST, Action.PUBLISH}), box.id))

    @classmethod
    def of_parent(cls, user: User, box: Box) -> "Principal":
        """Returns the principal with which a box manages its children. It does not reach the box itself."""
        scope = Scope(_RUNNING_CHILDREN, workspace=box.workspace, labels=box.labels, parent_id=box.id)
        return cls(user.id, user.name, scope, key=f"box:{box.name}", tokens=tuple(box.tokens))

    @property
    def boxes(self) -> BoxFilter:
        """A filter for queries, which selects the boxes that this principal reaches."""
        scope = self.scope
        return BoxFilter(self.user_id, scope.box_id, scope.workspace, scope.labels, scope.parent_id)

    def may(self, action: Action) -> bool:
        return action in self.scope.actions

    def require(self, action: Action) -> None:
        if self.may(action):
            return
        if self.scope.parent_id:
            raise NotPermittedError(f"a box may not {action.value}", "leave that to its owner")
        if action in (Action.ADMINISTER, Action.MONITOR):
            raise NotPermittedError("only an admin may do that", "ask one")
        raise NotPermittedError(
            f"this credential may not {action.value}", "use your SSH key, or a token with no limits"
        )

    def reaches(self, thing: Box | Snapshot | Surface) -> bool:
        scope = self.scope
        if thing.user_id != self.user_id:
            return False
        if scope.is_whole_fleet:
            return True
        if isinstance(thing, Surface):
            # The query that found the surface has already matched its box against the scope's other fields.
            return thing.box_id is not None and scope.box_id in (None, thing.box_id)
        is_image_builder = isinstance(thing, Box) and thing.name == BUILDER
        parent_id = thing.parent_id if isinstance(thing, Box) else None
        return (
            scope.box_id in (None, thing.id)
            and scope.workspace in (None, thing.workspace)
            and not (scope.workspace and is_image_builder)
            and scope.labels.items() <= thing.labels.items()
            and scope.parent_id in (None, parent_id)
        )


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
                things = argument if isinstance(argument, list) else [argument]
                for thing in things:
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
            is_public_method = inspect.isfunction(member) and not name.startswith("_")
            if is_public_method and not getattr(member, "actions", None):
                raise TypeError(f"{cls.__name__}.{name} needs @operation, with the actions that it takes")
