"""Users and their keys: what admins do to anyone's account, and what users do to their own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hopd.core.errors import NotFoundError, RefusedError, UsageError, suggest
from hopd.fleet.accounts.audit import Audit
from hopd.fleet.accounts.capped_tokens import check_not_capped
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
    """How much of each quota the user is using."""
    all_boxes: int
    """The number of the user's boxes, including the archived ones, which `use` leaves out."""
    kept: dict[str, int]
    """The bytes that the user's starts, saves and trash take, from `Quotas.kept_for_later`."""


@dataclass
class Users(Operations):
    _store: Store
    _quotas: Quotas
    _audit: Audit
    _events: Events
    _clock: Clock

    @operation(Action.ADMINISTER)
    async def describe(self, who: Principal, removed: bool = False) -> list[dict[str, Any]]:
        """Returns the name, admin flag and key fingerprints of each user. With `removed`, lists the removed users."""
        users = await self._store.users.removed() if removed else await self._store.users.present()
        descriptions = []
        for user in users:
            fingerprints = [key.fingerprint for key in await self._store.keys.of(user.id)]
            descriptions.append({"name": user.name, "admin": user.admin, "keys": fingerprints})
        return descriptions

    @operation(Action.ADMINISTER)
    async def with_key(self, who: Principal, fingerprint: str) -> User | None:
        return await self._store.users.with_key(fingerprint)

    @operation(Action.ADMINISTER)
    async def add(self, who: Principal, name: str, keys: list[PublicKey], *, admin: bool) -> User:
        """Adds the keys to the user of that name, who is made if need be."""
        await check_not_capped(self._store, who, "add a user or a key")
        name = check_name(name, "user")
        async with self._store.transaction():
            for key in keys:
                owner = await self._store.users.with_key(key.fingerprint)
                if owner and owner.name != name:
                    raise RefusedError(
                        f"the key {key.fingerprint} already belongs to {owner.name}",
                        "give each user a key of their own",
                    )
            user = await self._store.users.named(name) or await self._enrol(name, keys)
            await self._add_keys(user.id, keys)
            return await self._store.users.make_admin(user.id) if admin else user

    async def _enrol(self, name: str, keys: list[PublicKey]) -> User:
        """Makes a new user, or reinstates a removed one who had this name and one of these keys.

        A reinstated user gets their data back. A newcomer who only has the same name gets none of it.
        """
        if former := await self._store.users.removed_with_a_key(name, [key.fingerprint for key in keys]):
            await self._store.keys.delete_all(former.id)
            return await self._store.users.reinstate(former.id)
        return await self._store.users.add(name, self._clock())

    async def _add_keys(self, user_id: int, keys: list[PublicKey]) -> None:
        existing = {key.fingerprint for key in await self._store.keys.of(user_id)}
        fresh = [key for key in keys if key.fingerprint not in existing]  # Replacing a key would revoke its tokens.
        if fresh and len(existing) + len(fresh) > MAX_KEYS:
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
        """Marks the user of that name as removed, and returns the users that it marked.

        Only the records change here. `UserRemoval`, in the daemon, then stops the user's work and does the purge.
        A purge applies to the users of that name who were removed earlier, and to the present one only if there are
        none.
        """
        store = self._store
        async with store.transaction():
            if purge:
                removed_earlier = await store.users.mark_removed_for_purge(name.lower())
                if removed_earlier:
                    return removed_earlier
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
        user_ids = {user.id for user in users}
        topics = [Topic.rows("users", user.id) for user in users]
        async for _ in self._events.follow(*topics):
            not_yet_purged = await self._store.users.removed()
            if user_ids.isdisjoint(user.id for user in not_yet_purged):
                return

    @operation(Action.ADMINISTER)
    async def set_quota(self, who: Principal, name: str, changes: dict[str, int | None]) -> Account:
        async with self._store.transaction():
            user = await self._find(name)
            user = await self._store.users.set_quota(user.id, user.quota.model_copy(update=changes))
        return await self._account(user)

    @operation(Action.ADMINISTER)
    async def read_audit(self, who: Principal, name: str | None, limit: int) -> list[AuditEntry]:
        """Returns the latest entries of the audit log, oldest first. With `name`, returns only that user's."""
        await self._audit.flush()
        return await self._store.audit.latest(None if name is None else name.lower(), limit)

    @operation(Action.ACCOUNT)
    async def own_account(self, who: Principal) -> Account:
        return await self._account(await self._find(who.name))

    async def _account(self, user: User) -> Account:
        keys = await self._store.keys.of(user.id)
        all_boxes = await self._store.boxes.count(user.id)
        use = await self._quotas.use(user.id)
        kept = await self._quotas.kept_for_later(user.id)
        return Account(user, keys, use, all_boxes, kept)

    @operation(Action.ACCOUNT)
    async def own_keys(self, who: Principal) -> list[Key]:
        return await self._store.keys.of(who.user_id)

    @operation(Action.ACCOUNT)
    async def add_own_keys(self, who: Principal, keys: list[PublicKey]) -> None:
        """Adds keys to the caller's account. Unlike `add`, it does not reveal who owns a key that is already taken."""
        await check_not_capped(self._store, who, "add a key")
        async with self._store.transaction():
            for key in keys:
                known = await self._store.keys.get(key.fingerprint)
                if known and known.user_id != who.user_id:
                    raise RefusedError(f"the key {key.fingerprint} is someone else's", "make one of your own")
            await self._find(who.name)  # The user may have been removed while the keys were being read.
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
            named_keys = [_find_key(keys, reference) for reference in references]
            chosen = {key.fingerprint: key for key in named_keys}
            if len(chosen) == len(keys):
                problem = "that is your only key" if len(keys) == 1 else "those are all of your keys"
                raise RefusedError(problem, "first add another, with key add")
            for fingerprint in chosen:
                await self._store.keys.delete(fingerprint)
            # Tokens from the first release have no key on record, so any of them may belong to one of these keys.
            await self._store.tokens.delete_keyless(who.user_id)
        return list(chosen.values())


def _find_key(keys: list[Key], reference: str) -> Key:
    """Returns the one key whose comment is `reference`, or whose fingerprint starts with it."""
    start = f"SHA256:{reference.removeprefix('SHA256:')}"
    matching = [key for key in keys if comment_of(key) == reference or key.fingerprint.startswith(start)]
    if not reference or not matching:
        raise NotFoundError(f"you have no key {reference!r:.80}", "key ls lists them")
    if len(matching) > 1:
        raise UsageError(f"{len(matching)} of your keys match {reference!r:.80}", "give its fingerprint, from key ls")
    return matching[0]


def comment_of(key: Key) -> str:
    fields = key.public_key.split(" ", 2)  # A public key is "TYPE DATA [COMMENT]".
    return fields[2] if len(fields) == 3 else ""
