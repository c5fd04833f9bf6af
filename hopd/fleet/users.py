"""Who may log in. A user is known by their public keys."""

import time

from hopd.errors import NotFoundError, RefusedError, suggest
from hopd.fleet.keys import PublicKey
from hopd.fleet.names import check_name
from hopd.store.database import Database
from hopd.store.records import Key, User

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
            for key in keys:
                if not await self.with_key(key.fingerprint):  # Replacing it would revoke its tokens.
                    record = Key(fingerprint=key.fingerprint, user_id=user.id, public_key=key.text)
                    await self._db.insert(record, replace=True)
            return (await self._db.update(User, "id = ?", user.id, admin=admin or user.admin))[0]

    async def _enrol(self, name: str, keys: list[PublicKey]) -> User:
        """Someone removed gets their data back with an old key. A newcomer with the same name gets none of it."""
        where = "name = ? AND id IN (SELECT user_id FROM keys WHERE fingerprint IN (SELECT value FROM json_each(?)))"
        if former := await self._db.first(User, where, name, [key.fingerprint for key in keys]):
            await self._db.delete(Key, "user_id = ?", former.id)
            return (await self._db.update(User, "id = ?", former.id, removed_at=None, admin=False))[0]
        sql = "INSERT INTO users (name, admin, created_at) VALUES (?, 0, ?) RETURNING *"
        return User.model_validate(dict((await self._db.rows(sql, name, time.time()))[0]))

    async def remove(self, name: str) -> None:
        """Their boxes and secrets are kept."""
        if not await self._db.update(User, f"{_PRESENT} AND name = ?", name.lower(), removed_at=time.time()):
            names = [user.name for user in await self.all()]
            raise NotFoundError(f"there is no user {name!r}", suggest(name, names, "hopd user ls lists them"))
