"""What a user asks of a new box, checked before anything is made."""

import math
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

from box_guest.protocol.durations import duration_in_words
from hopd.core.errors import OptionError, UsageError
from hopd.egress.policy import Policy
from hopd.egress.providers import MODEL_CREDENTIALS
from hopd.fleet.accounts.secrets import RESERVED_VARIABLES, VARIABLE_NAME
from hopd.fleet.base.durations import is_never, seconds
from hopd.fleet.base.names import Login
from hopd.store.queries import Store
from hopd.store.records import Box, Sandbox

_LABEL = re.compile(r"[A-Za-z0-9][A-Za-z0-9_./-]{0,62}")
_MOST_PAIRS = 64
_LONGEST_LABEL = 256
_LONGEST_VARIABLE = 8192


@dataclass(frozen=True)
class Lifetime:
    ttl: float | None = None
    delete_after: float | None = None
    """Each is infinite for `never`, which clears the deadline."""
    always_on: bool = False

    @classmethod
    def parse(cls, ttl: str | None, delete_after: str | None, always_on: bool) -> "Lifetime":
        if ttl is not None and always_on:
            raise UsageError("--ttl and --always-on contradict each other", "give one of them")
        return cls(_deadline(ttl, "--ttl"), _deadline(delete_after, "--delete-after"), always_on)

    def in_words(self) -> str:
        """What will become of the box, after its name. Empty if nothing is set."""
        fates = ["stays on"] * self.always_on
        for length, fate, otherwise in (
            (self.ttl, "will be suspended", "is suspended only when idle"),
            (self.delete_after, "will be removed", "is kept until rm"),
        ):
            if length:
                fates.append(otherwise if length == math.inf else f"{fate} in {duration_in_words(length)}")
        return " and ".join(fates)

    async def apply(self, store: Store, box: Box, now: float) -> None:
        """Sets the deadlines that were given, counting from now, and leaves the others."""

        def moment(length: float | None) -> float | None:
            return None if length in (None, math.inf) else now + (length or 0)

        async with store.transaction():
            if self.ttl or self.always_on:
                await store.boxes.set_suspension(box.id, moment(self.ttl), always_on=self.always_on)
            if self.delete_after:
                await store.boxes.set_deletion(box.id, moment(self.delete_after))


@dataclass(frozen=True)
class BoxOptions:
    login: Login
    egress: Policy | None = None
    labels: dict[str, str] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    pip: tuple[str, ...] = ()
    lifetime: Lifetime = field(default_factory=Lifetime)
    ports: tuple[int, ...] = ()
    spawn: int = 0
    sandbox: Sandbox | None = None
    on_name_held: Callable[[], Awaitable[None]] | None = None
    """Awaited once no other box can get the name, so that a client which gives up knows that it may remove it."""


def _deadline(text: str | None, option: str) -> float | None:
    if found := re.fullmatch(r"\s*(?:\d+[A-Za-z]*?[wdWD]\s*)?([\d.]{1,9})\s*(M|(?i:mo|mos|months?))\s*", text or ""):
        number = found[1]
        problem = "could mean months or minutes" if found[2] == "M" else "is in months, which vary in length"
        raise UsageError(
            f"{option} {text} {problem}", f"write {number}min for minutes, or a number of days, such as 180d"
        )
    return math.inf if is_never(text) else seconds(text, option)


def dollars(text: str | None, option: str) -> float | None:
    if text is None:
        return None
    with suppress(ValueError):
        return float(re.sub(r"(?i)\A\s*(us)?\$|\A\s*usd|(\$|usd|dollars?)\s*\Z", "", text))
    raise OptionError(option, f"{text[:40]!r} is not an amount of US dollars", "write it as 5 or 2.50")


def parse_labels(pairs: Iterable[str]) -> dict[str, str]:
    return _parse_pairs(pairs, "--label", _LABEL, _LONGEST_LABEL)


def valid_labels(pairs: Mapping[str, str]) -> dict[str, str]:
    """Those of the pairs that can be labels."""
    fits = (
        (key, it) for key, it in pairs.items() if _LABEL.fullmatch(key) and len(it) <= _LONGEST_LABEL and "\0" not in it
    )
    return dict(islice(fits, _MOST_PAIRS))


def parse_env(pairs: Iterable[str]) -> dict[str, str]:
    env = _parse_pairs(pairs, "--env", VARIABLE_NAME, _LONGEST_VARIABLE)
    for name in env:
        if name in MODEL_CREDENTIALS:
            raise UsageError(f"--env would store {name} unsealed", f"use secret set {name}")
        if name in RESERVED_VARIABLES:
            raise UsageError(f"{name} is set by hopd in every box", "leave it out")
    return env


def _parse_pairs(pairs: Iterable[str], option: str, key: re.Pattern[str], longest: int) -> dict[str, str]:
    found = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not equals or not key.fullmatch(name) or len(value) > longest or "\0" in value:
            raise UsageError(
                f"{option} {name[:40]!r} is not a valid KEY=VALUE",
                f"a key is one word of letters, digits and _, and a value has up to {longest} characters",
            )
        found[name] = value
    if len(found) > _MOST_PAIRS:
        raise UsageError(f"{option} may be given {_MOST_PAIRS} times", "give fewer")
    return found
