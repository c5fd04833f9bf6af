"""Users and their keys: what admins do to anyone's account, and what users do to their own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hopd.core.errors import NotFoundError, RefusedError, UsageError, suggest
from hopd.fleet.accounts.audit import Audit
from hopd.fleet.accounts.principal import Action, Operations, Principal, operation
from hopd.fleet.accounts.quotas import Quotas
from hopd.fleet.accounts.ssh_keys import PublicKey
from hopd.fleet.base.clock import Clock
from hopd.fleet.base.events import Events, Topic
from hopd.fleet.base.names import check_name
from hopd.store.queries import Store
from hopd.store.records import AuditEntry, Key, Quota, User

MAX_KEYS = 100


@dataclass(frozen=True)
class Account:
    user: User
    keys: list[Key]
    use: Quota
    all_boxes: int
    """With the archived ones, which `use` leaves out."""
    kept: dict[str, int]
    """The bytes of their starts, saves and trash."""


@dataclass
class Users(Operations):
    _store: Store
    _quotas: Quotas
    _audit: Audit
    _events: Events
    _clock: Clock

    @operation(Action.ADMINISTER)
    async def describe(self, who: Principal, removed: bool = False) -> list[dict[str, Any]]:
        users, keys = self._store.users, self._store.keys
        return [
            {"name": user.name, "admin": user.admin, "keys": [key.fingerprint for key in await keys.of(user.id)]}
            for user in await (users.removed() if removed else users.present())
        ]

    @operation(Action.ADMINISTER)
    async def with_key(self, who: Principal, fingerprint: str) -> User | None:
        return await self._store.users.with_key(fingerprint)

    @operation(Action.ADMINISTER)
    async def add(self, who: Principal, name: str, keys: list[PublicKey], *, admin: bool) -> User:
        """Adds the keys to the user of that name, who is made if need be."""
        name = check_name(name, "user")
        async with self._store.transaction():
            for key in keys:
                if (owner := await self._store.users.with_key(key.fingerprint)) and owner.name != name:
                    raise RefusedError(
                        f"the key {key.fingerprint} already belongs to {owner.name}",
                        "give each user a key of their own",
                    )
            user = await self._store.users.named(name) or await self._enrol(name, keys)
            await self._add_keys(user.id, keys)
            return await self._store.users.make_admin(user.id) if admin else user

    async def _enrol(self, name: str, keys: list[PublicKey]) -> User:
        """Someone removed gets their data back with an old key. A newcomer with the same name gets none of it."""
        if former := await self._store.users.removed_with_a_key(name, [key.fingerprint for key in keys]):
            await self._store.keys.delete_all(former.id)
            return await self._store.users.reinstate(former.id)
        return await self._store.users.add(name, self._clock())

    async def _add_keys(self, user_id: int, keys: list[PublicKey]) -> None:
        had = {key.fingerprint for key in await self._store.keys.of(user_id)}
        fresh = [key for key in keys if key.fingerprint not in had]  # Replacing a key would revoke its tokens.
        if fresh and len(had) + len(fresh) > MAX_KEYS:
            raise RefusedError(f"a user may have {MAX_KEYS} keys", "remove some with key rm")
        for key in fresh:
            record = Key(fingerprint=key.fingerprint, user_id=user_id, public_key=key.text, created_at=self._clock())
            await self._store.keys.put(record)

    async def _find(self, name: str) -> User:
        if user := await self._store.users.named(name.lower()):
            return user
        names = [user.name for user in await self._store.users.present()]
        raise NotFoundError(f"there is no user {name!r}", suggest(name, names, "user ls lists them"))

    @operation(Action.ADMINISTER)
    async def remove(self, who: Principal, name: str, *, purge: bool = False) -> list[User]:
        """Only the records change here. `UserRemoval`, in the daemon, then stops the user's work and does the purge.

        A purge takes those of that name who were removed before, and only if there are none the present one.
        """
        store = self._store
        async with store.transaction():
            if purge and (former := await store.users.mark_removed_for_purge(name.lower())):
                return former
            user = await self._find(name)
            if user.admin and not await store.users.has_another_admin(user.id):
                raise RefusedError(f"{user.name} is the last admin", "first add another, with user add NAME --admin")
            await store.boxes.clear_deletions(user.id)  # A removed user cannot put a box's deletion off any more.
            # Tokens, notices and web logins must not come back to life if the user is added again.
            await store.tokens.delete_all(user.id)
            await store.notices.delete_all(user.id)
            await store.logins.delete_all(user.id)
            return [await store.users.mark_removed(user.id, self._clock(), purging=purge)]

    @operation(Action.ADMINISTER)
    async def wait_for_purge(self, who: Principal, users: list[User]) -> None:
        async for _ in self._events.follow(*(Topic.rows("users", user.id) for user in users)):
            if {user.id for user in users}.isdisjoint(user.id for user in await self._store.users.removed()):
                return

    @operation(Action.ADMINISTER)
    async def set_quota(self, who: Principal, name: str, changes: dict[str, int | None]) -> Account:
        async with self._store.transaction():
            user = await self._find(name)
            user = await self._store.users.set_quota(user.id, user.quota.model_copy(update=changes))
        return await self._account(user)

    @operation(Action.ADMINISTER)
    async def read_audit(self, who: Principal, name: str | None, limit: int) -> list[AuditEntry]:
        """The latest entries, oldest first."""
        await self._audit.flush()
        return await self._store.audit.latest(name and name.lower(), limit)

    @operation(Action.ACCOUNT)
    async def own_account(self, who: Principal) -> Account:
        return await self._account(await self._find(who.name))

    async def _account(self, user: User) -> Account:
        keys, boxes = await self._store.keys.of(user.id), await self._store.boxes.count(user.id)
        return Account(user, keys, await self._quotas.use(user.id), boxes, await self._quotas.kept_for_later(user.id))

    @operation(Action.ACCOUNT)
    async def own_keys(self, who: Principal) -> list[Key]:
        return await self._store.keys.of(who.user_id)

    @operation(Action.ACCOUNT)
    async def add_own_keys(self, who: Principal, keys: list[PublicKey]) -> None:
        """Unlike `add`, this does not say whose a key is."""
        async with self._store.transaction():
            for key in keys:
                if (known := await self._store.keys.get(key.fingerprint)) and known.user_id != who.user_id:
                    raise RefusedError(f"the key {key.fingerprint} is someone else's", "make one of your own")
            await self._find(who.name)  # They may have been removed while the keys were being read.
            await self._add_keys(who.user_id, keys)

    @operation(Action.ACCOUNT)
    async def remove_own_keys(self, who: Principal, words: Sequence[str]) -> list[Key]:
        """Removes all the keys that are named, with their tokens and web logins, or else none of them.

        The words together may be one key's comment. Otherwise each is a comment, a fingerprint or the start of one.
        """
        async with self._store.transaction():
            keys = await self.own_keys(who)
            is_one_comment = any(comment_of(key) == " ".join(words) for key in keys)
            references = [" ".join(words)] if is_one_comment else words
            chosen = {key.fingerprint: key for key in (_find_key(keys, reference) for reference in references)}
            if len(chosen) == len(keys):
                which = "that is your only key" if len(keys) == 1 else "those are all of your keys"
                raise RefusedError(which, "first add another, with key add")
            for fingerprint in chosen:
                await self._store.keys.delete(fingerprint)
            # The first release did not note a token's key, so any such token may have been one of these keys'.
            await self._store.tokens.delete_keyless(who.user_id)
        return list(chosen.values())


def _find_key(keys: list[Key], reference: str) -> Key:
    start = f"SHA256:{reference.removeprefix('SHA256:')}"
    found = [key for key in keys if reference and (comment_of(key) == reference or key.fingerprint.startswith(start))]
    if not found:
        raise NotFoundError(f"you have no key {reference!r:.80}", "key ls lists them")
    if len(found) > 1:
        raise UsageError(f"{len(found)} of your keys match {reference!r:.80}", "give its fingerprint, from key ls")
    return found[0]


def comment_of(key: Key) -> str:
    return "".join(key.public_key.split(" ", 2)[2:])
