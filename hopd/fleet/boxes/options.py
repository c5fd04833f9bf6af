"""What a user asks of a new box, checked before anything is made."""

import math
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

from box_guest.protocol.durations import duration_in_words
from hopd.core.errors import OptionError, UsageError
from hopd.egress.dialects import MODEL_CREDENTIALS
from hopd.egress.policy import Policy
from hopd.fleet.accounts.secrets import RESERVED_VARIABLES, VARIABLE_NAME
from hopd.fleet.base.durations import is_never, seconds
from hopd.fleet.base.names import Login
from hopd.store.queries import Store
from hopd.store.records import Box, Sandbox

_LABEL = re.compile(r"[A-Za-z0-9][A-Za-z0-9_./-]{0,62}")
_MOST_PAIRS = 64
_LONGEST_LABEL = 256
_LONGEST_VARIABLE = 8192
# A duration that ends in months, or in an M that may mean them. The groups are that last number and its unit.
_MONTHS = re.compile(r"\s*(?:\d+[A-Za-z]*?[wdWD]\s*)?([\d.]{1,9})\s*(M|(?i:mo|mos|months?))\s*")
_CURRENCY_MARK = re.compile(r"(?i)\A\s*(us)?\$|\A\s*usd|(\$|usd|dollars?)\s*\Z")


@dataclass(frozen=True)
class Lifetime:
    """When a box is to be suspended and removed.

    Each length is in seconds. None leaves that deadline as it is, and infinity, which stands for `never`, clears it.
    """

    ttl: float | None = None
    delete_after: float | None = None
    always_on: bool = False

    @classmethod
    def parse(cls, ttl: str | None, delete_after: str | None, always_on: bool) -> "Lifetime":
        if ttl is not None and always_on:
            raise UsageError("--ttl and --always-on contradict each other", "give one of them")
        return cls(_deadline(ttl, "--ttl"), _deadline(delete_after, "--delete-after"), always_on)

    def in_words(self) -> str:
        """Returns what will become of the box, as words to follow its name. Empty if nothing is set."""
        fates = []
        if self.always_on:
            fates.append("stays on")
        if self.ttl == math.inf:
            fates.append("is suspended only when idle")
        elif self.ttl:
            fates.append(f"will be suspended in {duration_in_words(self.ttl)}")
        if self.delete_after == math.inf:
            fates.append("is kept until rm")
        elif self.delete_after:
            fates.append(f"will be removed in {duration_in_words(self.delete_after)}")
        return " and ".join(fates)

    async def apply(self, store: Store, box: Box, now: float) -> None:
        """Sets the deadlines that were given, counting from now, and leaves the others."""

        def moment(length: float | None) -> float | None:
            if length is None or length == math.inf:
                return None
            return now + length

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
    """A callback that is awaited once no other box can get the name.

    From then on, a client that gives up knows that it may remove the box of that name.
    """


def _deadline(text: str | None, option: str) -> float | None:
    """Returns the option's duration in seconds, or infinity for `never`. Months are refused."""
    if months := _MONTHS.fullmatch(text or ""):
        number, unit = months.groups()
        problem = "could mean months or minutes" if unit == "M" else "is in months, which vary in length"
        raise UsageError(
            f"{option} {text} {problem}", f"write {number}min for minutes, or a number of days, such as 180d"
        )
    return math.inf if is_never(text) else seconds(text, option)


def dollars(text: str | None, option: str) -> float | None:
    """Parses an amount of US dollars, such as 5, $2.50 or 3 USD."""
    if text is None:
        return None
    with suppress(ValueError):
        return float(_CURRENCY_MARK.sub("", text))
    raise OptionError(option, f"{text[:40]!r} is not an amount of US dollars", "write it as 5 or 2.50")


def parse_labels(pairs: Iterable[str]) -> dict[str, str]:
    return _parse_pairs(pairs, "--label", _LABEL, _LONGEST_LABEL)


def valid_labels(pairs: Mapping[str, str]) -> dict[str, str]:
    """Returns the pairs that are valid as labels, up to the most that a box may have."""
    valid = ((key, value) for key, value in pairs.items() if _is_valid_pair(key, value, _LABEL, _LONGEST_LABEL))
    return dict(islice(valid, _MOST_PAIRS))


def parse_env(pairs: Iterable[str]) -> dict[str, str]:
    env = _parse_pairs(pairs, "--env", VARIABLE_NAME, _LONGEST_VARIABLE)
    for name in env:
        if name in MODEL_CREDENTIALS:
            raise UsageError(f"--env would store {name} unsealed", f"use secret set {name}", field="env")
        if name in RESERVED_VARIABLES:
            raise UsageError(f"{name} is set by hopd in every box", "leave it out", field="env")
    return env


def _is_valid_pair(key: str, value: str, key_pattern: re.Pattern[str], longest: int) -> bool:
    return key_pattern.fullmatch(key) is not None and len(value) <= longest and "\0" not in value


def _parse_pairs(pairs: Iterable[str], option: str, key_pattern: re.Pattern[str], longest: int) -> dict[str, str]:
    parsed = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not equals or not _is_valid_pair(key, value, key_pattern, longest):
            raise OptionError(
                option,
                f"{key[:40]!r} is not a valid KEY=VALUE",
                f"a key is one word of letters, digits and _, and a value has up to {longest} characters",
            )
        parsed[key] = value
    if len(parsed) > _MOST_PAIRS:
        raise OptionError(option, f"may be given {_MOST_PAIRS} times", "give fewer")
    return parsed
