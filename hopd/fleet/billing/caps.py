"""Setting, listing and removing spending caps. `holds.py` makes work wait at them."""

import secrets
from dataclasses import dataclass

from hopd.api.caps import CapKind, CapSubject, CapView, Per
from hopd.core.errors import NotFoundError, NotPermittedError, OptionError, RefusedError, UsageError, suggest
from hopd.egress.dialects import MODEL_CREDENTIALS
from hopd.fleet.accounts.principal import Action, Operations, Principal, operation
from hopd.fleet.accounts.secrets import SecretStore
from hopd.fleet.base.clock import Clock
from hopd.fleet.base.progress import Progress
from hopd.fleet.billing.cap_standing import Standing, in_dollars
from hopd.fleet.boxes.options import dollars as parse_dollars
from hopd.fleet.boxes.options import valid_labels
from hopd.store.cap_records import Cap
from hopd.store.queries import Store

MAX_CAPS = 500
_SMALLEST = 0.0001
_LARGEST = 1e9


def parse_amount(text: str | None) -> float:
    amount = parse_dollars(text, "dollars")
    if amount is None or not _SMALLEST <= amount <= _LARGEST:
        problem = f"must be from {in_dollars(_SMALLEST)} to {in_dollars(_LARGEST)}"
        raise OptionError("dollars", problem, "correct it, or remove the cap with cap rm")
    return round(amount, 8)


def check_may_lift(who: Principal, cap: Cap) -> None:
    """Refuses to let a user loosen a cap that an admin has put on them, or a token loosen one that it is under."""
    if cap.set_by_admin and cap.user_id == who.user_id:
        raise NotPermittedError("an admin has put that cap on you, so you may not lift it", "ask an admin")
    if cap.kind == "token" and cap.name in who.tokens:
        raise NotPermittedError("a token may not lift a cap that it is under", "use your SSH key")


@dataclass(frozen=True)
class _Subject:
    """What a command's cap is on."""

    user_id: int
    kind: CapKind = "user"
    name: str = ""
    set_by_admin: bool = False

    def has(self, cap: Cap) -> bool:
        return self == _Subject(cap.user_id, cap.kind, cap.name, cap.set_by_admin)


@dataclass
class Caps(Operations):
    _store: Store
    _secrets: SecretStore
    _clock: Clock

    @operation(Action.ACCOUNT)
    async def set(self, who: Principal, named: CapSubject, dollars: float, per: Per, progress: Progress) -> CapView:
        """Sets a cap, or changes its amount. What has already been spent in the period counts against it."""
        async with self._store.transaction():
            subject = await self._subject(who, named)
            caps = await self._store.caps.of(subject.user_id)
            cap = next((cap for cap in caps if subject.has(cap) and cap.per == per), None)
            if cap is None:
                await self._check_new(subject, caps, progress)
                cap = Cap(id=f"c{secrets.token_hex(8)}", per=per, dollars=dollars, **vars(subject))
                await self._store.caps.add(cap)
            else:
                if dollars > cap.dollars:
                    check_may_lift(who, cap)
                cap = await self._store.caps.set_amount(cap.id, dollars)
        if subject == _Subject(who.user_id):
            for other in caps:
                if other.set_by_admin and other.per == per and other.dollars < dollars:
                    progress("an admin has put a lower cap on you, which still applies; cap ls shows it")
        return await self._view(cap)

    async def _check_new(self, subject: _Subject, caps: list[Cap], progress: Progress) -> None:
        """Raises unless the subject can have one more cap. `caps` are those that its user has."""
        stored = self._secrets.of(subject.user_id)
        in_box = next((secret.name for secret in stored if secret.in_box and secret.name in MODEL_CREDENTIALS), None)
        if subject.set_by_admin:
            # Nothing that a user has done may keep an admin from capping them.
            if in_box:
                progress(f"that user's {in_box} is --in-box, and what a box spends past the gateway is not counted")
            return
        if in_box:
            raise RefusedError(
                f"a cap cannot be kept while {in_box} is in the box", f"secret set {in_box} again, without --in-box"
            )
        if len(caps) >= MAX_CAPS:
            raise RefusedError(f"a user may have {MAX_CAPS} caps", "remove one with cap rm")
        if subject.kind == "token":
            names = [token.name for token in await self._store.tokens.of(subject.user_id)]
            if subject.name not in names:
                # The name is not quoted back, since it may be a token's value, typed in the wrong place.
                hint = suggest(subject.name, names, "token ls lists them")
                raise NotFoundError("you have no token of that name", hint, field="token")

    @operation(Action.ACCOUNT)
    async def all(self, who: Principal) -> list[CapView]:
        """Returns the caller's caps. An admin also gets those that admins have put on other users."""
        caps = await self._store.caps.of(who.user_id)
        if who.may(Action.ADMINISTER):
            others = {user.id for user in await self._store.users.present()} - {who.user_id}
            caps += [cap for cap in await self._store.caps.set_by_admins() if cap.user_id in others]
        return [await self._view(cap) for cap in caps]

    @operation(Action.ACCOUNT)
    async def remove(self, who: Principal, named: CapSubject, per: Per | None) -> list[CapView]:
        """Removes the subject's cap for that period, or both of its caps, and returns them as they were."""
        async with self._store.transaction():
            subject = await self._subject(who, named)
            caps = [cap for cap in await self._store.caps.of(subject.user_id) if per in (None, cap.per)]
            chosen = [cap for cap in caps if subject.has(cap)]
            if not chosen and subject == _Subject(who.user_id):
                # A user with no cap of their own must mean the admin's, and is told why that one stays.
                chosen = [cap for cap in caps if cap.set_by_admin]
            if not chosen:
                raise NotFoundError("there is no such cap", "cap ls lists them")
            for cap in chosen:
                check_may_lift(who, cap)
                await self._store.caps.delete(cap.id)
        return [await self._view(cap) for cap in chosen]

    async def _subject(self, who: Principal, named: CapSubject) -> _Subject:
        given = [value for value in (named.project, named.token, named.user) if value is not None]
        if len(given) > 1:
            raise UsageError("a cap is on one project, one token or one user", "name only one of them")
        if named.project is not None:
            if not named.project or not valid_labels({"project": named.project}):
                raise OptionError("--project", "is not a project's name", "give the value of its boxes' label project")
            return _Subject(who.user_id, "project", named.project)
        if named.token is not None:
            return _Subject(who.user_id, "token", named.token.lower())
        if named.user is None:
            return _Subject(who.user_id)
        who.require(Action.ADMINISTER)
        user = await self._store.users.named(named.user.lower())
        if user is None:
            raise NotFoundError(f"there is no user {named.user[:60]!r}", "user ls lists them", field="user")
        # An admin who names themselves gets a cap of their own, since there may be no other admin to lift it.
        return _Subject(user.id, set_by_admin=user.id != who.user_id)

    async def _view(self, cap: Cap) -> CapView:
        standing = await Standing.of(self._store, cap, self._clock())
        user = await self._store.users.get(cap.user_id) if cap.kind == "user" else None
        return CapView(
            **cap.model_dump(include={"kind", "per", "dollars", "set_by_admin"}),
            name=user.name if user else cap.name,
            limit_usd=standing.limit,
            spent_usd=standing.spent,
            reached=standing.is_reached,
            resets_at=standing.resets_at,
        )
