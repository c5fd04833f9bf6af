"""Users, their credentials and secrets, and the audit."""

from collections.abc import Collection

from hopd.store.queries.base import AMONG, Queries
from hopd.store.records import NOBODY, AuditEntry, Key, Quota, RetiredSecret, Secret, Token, User, WebLogin

_PRESENT = "removed_at IS NULL"
PRESENT_USER = f"user_id IN (SELECT id FROM users WHERE {_PRESENT})"
"""An SQL condition that holds for a row whose user has not been removed."""


class UserQueries(Queries):
    async def get(self, user_id: int) -> User | None:
        """Returns the user, even one who has been removed."""
        return await self._db.first(User, "id = ?", user_id)

    async def named(self, name: str) -> User | None:
        return await self._db.first(User, f"{_PRESENT} AND name = ?", name)

    async def with_key(self, fingerprint: str) -> User | None:
        where = f"{_PRESENT} AND id = (SELECT user_id FROM keys WHERE fingerprint = ?)"
        return await self._db.first(User, where, fingerprint)

    async def present(self) -> list[User]:
        """Returns the users who have not been removed."""
        return await self._db.select(User, f"{_PRESENT} ORDER BY name")

    async def removed(self) -> list[User]:
        """Returns the removed users whose data is still kept."""
        return await self._db.select(User, f"NOT {_PRESENT} AND id != ? ORDER BY name", NOBODY)

    async def removed_with_a_key(self, name: str, fingerprints: list[str]) -> User | None:
        """Returns the removed user of that name who has one of these keys, unless that user is being purged.

        The caller must know that no present user has the name, because the query does not check that.
        """
        has_a_key = f"id IN (SELECT user_id FROM keys WHERE fingerprint {AMONG})"
        return await self._db.first(User, f"NOT purging AND name = ? AND {has_a_key}", name, fingerprints)

    async def has_another_admin(self, user_id: int) -> bool:
        return await self._db.exists(User, f"{_PRESENT} AND admin AND id != ?", user_id)

    async def add(self, name: str, now: float) -> User:
        sql = "INSERT INTO users (name, admin, created_at) VALUES (?, 0, ?) RETURNING *"
        return User.model_validate(dict((await self._db.rows(sql, name, now))[0]))

    async def make_admin(self, user_id: int) -> User:
        return await self._set(user_id, admin=True)

    async def set_quota(self, user_id: int, quota: Quota) -> User:
        return await self._set(user_id, quota=quota)

    async def mark_removed(self, user_id: int, now: float, *, purging: bool) -> User:
        return await self._set(user_id, removed_at=now, purging=purging)

    async def reinstate(self, user_id: int) -> User:
        return await self._set(user_id, removed_at=None, admin=False)

    async def _set(self, user_id: int, **changes: object) -> User:
        return (await self._db.update(User, "id = ?", user_id, **changes))[0]

    async def mark_removed_for_purge(self, name: str) -> list[User]:
        return await self._db.update(User, f"name = ? AND id != ? AND NOT {_PRESENT}", name, NOBODY, purging=True)

    async def delete_if_boxless(self, user_id: int) -> bool:
        return bool(await self._db.delete(User, "id = ? AND id NOT IN (SELECT user_id FROM boxes)", user_id))


class KeyQueries(Queries):
    async def get(self, fingerprint: str) -> Key | None:
        return await self._db.first(Key, "fingerprint = ?", fingerprint)

    async def of(self, user_id: int) -> list[Key]:
        return await self._db.select(Key, "user_id = ? ORDER BY created_at", user_id)

    async def holders(self) -> set[tuple[str, int]]:
        """Returns the fingerprint of each key that may log in, with its user's id."""
        rows = await self._db.rows(f"SELECT fingerprint, user_id FROM keys WHERE {PRESENT_USER}")
        return {(fingerprint, user_id) for fingerprint, user_id in rows}

    async def put(self, key: Key) -> None:
        await self._db.insert(key, replace=True)

    async def delete(self, fingerprint: str) -> None:
        await self._db.delete(Key, "fingerprint = ?", fingerprint)

    async def delete_all(self, user_id: int) -> None:
        await self._db.delete(Key, "user_id = ?", user_id)


class TokenQueries(Queries):
    async def with_digest(self, digest: str) -> Token | None:
        return await self._db.first(Token, f"digest = ? AND {PRESENT_USER}", digest)

    async def of(self, user_id: int) -> list[Token]:
        return await self._db.select(Token, "user_id = ? ORDER BY created_at", user_id)

    async def names_in_use(self, user_id: int, names: Collection[str]) -> list[str]:
        """Returns those of the names that a token or a token's cap still has. No other name can come to be capped."""
        sql = f"""SELECT name FROM (
                SELECT user_id, name FROM tokens UNION SELECT user_id, name FROM caps WHERE kind = 'token'
            ) WHERE user_id = ? AND name {AMONG} ORDER BY name"""
        return await self._db.column(sql, user_id, list(names))

    async def add(self, token: Token) -> None:
        await self._db.insert(token)

    async def delete(self, user_id: int, name: str) -> bool:
        return bool(await self._db.delete(Token, "user_id = ? AND name = ?", user_id, name))

    async def delete_all(self, user_id: int) -> None:
        await self._db.delete(Token, "user_id = ?", user_id)

    async def next_expiry(self) -> float | None:
        moment: float | None = (await self._db.column("SELECT min(expires_at) FROM tokens"))[0]
        return moment

    async def delete_expired(self, now: float) -> None:
        await self._db.delete(Token, "expires_at <= ?", now)

    async def delete_keyless(self, user_id: int) -> None:
        """Deletes the user's tokens that do not record which key they were issued to."""
        await self._db.delete(Token, "user_id = ? AND fingerprint IS NULL", user_id)


class LoginQueries(Queries):
    async def valid(self, digest: str, kind: str, now: float) -> WebLogin | None:
        return await self._db.first(WebLogin, "digest = ? AND kind = ? AND expires_at > ?", digest, kind, now)

    async def add(self, login: WebLogin, now: float, kept_per_key: int) -> None:
        """Adds a login. Also deletes the expired logins, and the key's oldest of this kind beyond `kept_per_key`."""
        old = "SELECT digest FROM logins WHERE fingerprint = ? AND kind = ? ORDER BY expires_at DESC LIMIT -1 OFFSET ?"
        async with self._db.transaction():
            await self._db.insert(login)
            where = f"expires_at <= ? OR digest IN ({old})"
            await self._db.delete(WebLogin, where, now, login.fingerprint, login.kind, kept_per_key)

    async def delete(self, digest: str) -> None:
        await self._db.delete(WebLogin, "digest = ?", digest)

    async def delete_all(self, user_id: int) -> int:
        where = "fingerprint IN (SELECT fingerprint FROM keys WHERE user_id = ?)"
        return await self._db.delete(WebLogin, where, user_id)


class SecretQueries(Queries):
    async def all(self) -> list[Secret]:
        return await self._db.select(Secret, "1 ORDER BY workspace, name")

    async def of(self, user_id: int) -> list[Secret]:
        return await self._db.select(Secret, "user_id = ? ORDER BY workspace, name", user_id)

    async def retired(self, user_id: int | None = None) -> list[RetiredSecret]:
        """Returns the retired secrets of one user, or of all users if `user_id` is None."""
        return await self._db.select(RetiredSecret, "user_id = coalesce(?, user_id) ORDER BY rowid", user_id)

    async def retire(self, secret: Secret, kept: int) -> None:
        """Stores the secret's value as a retired one. Only the user's latest `kept` retired secrets are kept."""
        await self._db.insert(RetiredSecret(**secret.model_dump(include=set(RetiredSecret.model_fields))))
        older = "SELECT rowid FROM retired_secrets WHERE user_id = ? ORDER BY rowid DESC LIMIT -1 OFFSET ?"
        await self._db.delete(RetiredSecret, f"rowid IN ({older})", secret.user_id, kept)

    async def put(self, secret: Secret) -> None:
        await self._db.insert(secret, replace=True)

    async def delete(self, user_id: int, workspace: str, name: str) -> bool:
        return bool(
            await self._db.delete(Secret, "user_id = ? AND workspace = ? AND name = ?", user_id, workspace, name)
        )


class AuditQueries(Queries):
    async def add(self, entry: AuditEntry) -> None:
        await self._db.insert(entry)

    async def trim(self, user: str, kept: int) -> None:
        """Deletes all but the user's latest `kept` entries."""
        oldest = "SELECT id FROM audit WHERE user = ?1 ORDER BY id DESC LIMIT 1 OFFSET ?2"
        await self._db.delete(AuditEntry, f"user = ?1 AND id <= ({oldest})", user, kept)

    async def latest(self, user: str | None, limit: int) -> list[AuditEntry]:
        """Returns the latest entries of one user, or of all users, with the oldest of them first."""
        where = "user = coalesce(?, user) ORDER BY id DESC LIMIT ?"
        newest_first = await self._db.select(AuditEntry, where, user, limit)
        return newest_first[::-1]
