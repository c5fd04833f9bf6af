"""Who may log in. A user is known by their public keys."""

import time
from typing import Any

from hopd.errors import NotFoundError, RefusedError, UsageError, suggest
from hopd.fleet.keys import PublicKey
from hopd.fleet.names import check_name
from hopd.store.database import Database
from hopd.store.records import NOBODY, Box, Key, Notice, Token, User, WebLogin

MAX_KEYS = 100
_PRESENT = "removed_at IS NULL"


class Users:
    """Nothing is cached, because `hopd user` changes these records from outside the daemon."""

    def __init__(self, database: Database) -> None:
        self._db = database

    async def with_key(self, fingerprint: str) -> User | None:
        where = f"{_PRESENT} AND id = (SELECT user_id FROM keys WHERE fingerprint = ?)"
        user = await self._db.first(User, where, fingerprint)
        return user and user.model_copy(update={"fingerprint": fingerprint})

    async def all(self) -> list[User]:
        return await self._db.select(User, f"{_PRESENT} ORDER BY name")

    async def removed(self) -> list[User]:
        """Those whose data is still kept."""
        return await self._db.select(User, f"NOT {_PRESENT} AND id != ? ORDER BY name", NOBODY)

    async def describe(self, removed: bool = False) -> list[dict[str, Any]]:
        return [
            {"name": user.name, "admin": user.admin, "keys": [key.fingerprint for key in await self.keys(user)]}
            for user in await (self.removed() if removed else self.all())
        ]

    async def key_holders(self) -> set[tuple[str, int]]:
        """Each key that may log in, with its user's id."""
        sql = f"SELECT fingerprint, user_id FROM keys WHERE user_id IN (SELECT id FROM users WHERE {_PRESENT})"
        return {(fingerprint, user_id) for fingerprint, user_id in await self._db.rows(sql)}

    async def keys(self, user: User) -> list[Key]:
        return await self._db.select(Key, "user_id = ? ORDER BY created_at", user.id)

    async def add(self, name: str, keys: list[PublicKey], *, admin: bool) -> User:
        """Adds the keys to the user of that name, who is made if need be."""
        name = check_name(name, "user")
        async with self._db.transaction():
            for key in keys:
                if (owner := await self.with_key(key.fingerprint)) and owner.name != name:
                    raise RefusedError(
                        f"the key {key.fingerprint} already belongs to {owner.name}",
                        "give each user a key of their own",
                    )
            user = await self._db.first(User, f"{_PRESENT} AND name = ?", name) or await self._enrol(name, keys)
            had = len(await self.keys(user))
            for key in keys:
                if not await self.with_key(key.fingerprint):  # Replacing it would revoke its tokens.
                    record = Key(fingerprint=key.fingerprint, user_id=user.id, public_key=key.text)
                    await self._db.insert(record, replace=True)
            if len(await self.keys(user)) > max(MAX_KEYS, had):
                raise RefusedError(f"a user may have {MAX_KEYS} keys", "remove some with key rm")
            return (await self._db.update(User, "id = ?", user.id, admin=admin or user.admin))[0]

    async def _enrol(self, name: str, keys: list[PublicKey]) -> User:
        """Someone removed gets their data back with an old key. A newcomer with the same name gets none of it."""
        where = "name = ? AND id IN (SELECT user_id FROM keys WHERE fingerprint IN (SELECT value FROM json_each(?)))"
        if former := await self._db.first(User, f"NOT purging AND {where}", name, [key.fingerprint for key in keys]):
            await self._db.delete(Key, "user_id = ?", former.id)
            return (await self._db.update(User, "id = ?", former.id, removed_at=None, admin=False))[0]
        sql = "INSERT INTO users (name, admin, created_at) VALUES (?, 0, ?) RETURNING *"
        return User.model_validate(dict((await self._db.rows(sql, name, time.time()))[0]))

    async def find(self, name: str) -> User:
        if user := await self._db.first(User, f"{_PRESENT} AND name = ?", name.lower()):
            return user
        names = [user.name for user in await self.all()]
        raise NotFoundError(f"there is no user {name!r}", suggest(name, names, "user ls lists them"))

    async def remove(self, name: str, *, purge: bool = False) -> list[User]:
        """Only the records change here. The daemon then cuts them off, and purges what it was told to.

        A purge takes those of that name who were removed before, and only if there are none the present one.
        """
        async with self._db.transaction():
            only_former = f"name = ? AND id != ? AND NOT {_PRESENT}"
            if purge and (former := await self._db.update(User, only_former, name.lower(), NOBODY, purging=True)):
                return former
            user = await self.find(name)
            if user.admin and not await self._db.first(User, f"{_PRESENT} AND admin AND id != ?", user.id):
                raise RefusedError(f"{user.name} is the last admin", "first add another, with user add NAME --admin")
            await self._db.update(Box, "user_id = ?", user.id, delete_at=None)  # They can no longer put it off.
            # None of these may come back to life if the user is added again.
            await self._db.delete(Token, "user_id = ?", user.id)
            await self._db.delete(Notice, "user_id = ?", user.id)
            await self._db.delete(WebLogin, "fingerprint IN (SELECT fingerprint FROM keys WHERE user_id = ?)", user.id)
            return await self._db.update(User, "id = ?", user.id, removed_at=time.time(), purging=purge)

    async def set_quota(self, name: str, changes: dict[str, int | None]) -> User:
        async with self._db.transaction():
            user = await self.find(name)
            return (await self._db.update(User, "id = ?", user.id, quota=user.quota.model_copy(update=changes)))[0]

    async def add_keys(self, user: User, keys: list[PublicKey]) -> None:
        """For users themselves, who are not told whose a key is."""
        async with self._db.transaction():
            for key in keys:
                if await self._db.first(Key, "fingerprint = ? AND user_id != ?", key.fingerprint, user.id):
                    raise RefusedError(f"the key {key.fingerprint} is someone else's", "make one of your own")
            await self.add((await self.find(user.name)).name, keys, admin=False)

    async def remove_key(self, user: User, reference: str) -> Key:
        """By its comment, or its fingerprint or the start of that. Its tokens and web logins go with it."""
        async with self._db.transaction():
            keys = await self.keys(user)
            start = f"SHA256:{reference.removeprefix('SHA256:')}"
            found = [
                key for key in keys if reference and (comment_of(key) == reference or key.fingerprint.startswith(start))
            ]
            if not found:
                raise NotFoundError(f"you have no key {reference!r:.80}", "key ls lists them")
            if len(found) > 1:
                raise UsageError(f"{len(found)} of your keys match that", "give its fingerprint, from key ls")
            if len(keys) == 1:
                raise RefusedError("that is your only key", "first add another, with key add")
            await self._db.delete(Key, "fingerprint = ?", found[0].fingerprint)
            await self._db.delete(Token, "user_id = ? AND fingerprint IS NULL", user.id)  # They may have been its.
        return found[0]


def comment_of(key: Key) -> str:
    return "".join(key.public_key.split(" ", 2)[2:])


def require_admin(user: User) -> None:
    if not user.admin:
        raise RefusedError("only an admin may do that", "ask one")
