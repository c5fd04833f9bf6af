"""The one way in which the fleet reaches a forge.

remote = await clients.find(box.user_id, box.workspace, plan.repo)
async with clients.calling(remote) as forge:
    pull = await forge.open_pull_request(remote.repository, proposal, key)
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from hopd.api.forges import ForgeKind
from hopd.core.errors import NextCommand, RefusedError
from hopd.fleet.accounts.secrets import SecretStore
from hopd.fleet.base.clock import Clock
from hopd.fleet.forges.addresses import GitUrl
from hopd.forges.connecting import Connect
from hopd.forges.errors import ForgeError, RateLimitedError
from hopd.forges.protocol import Forge, Repository
from hopd.forges.watching import Watcher
from hopd.store.forge_records import LastFailure, StoredForge
from hopd.store.queries import Store

_RECORD_EVERY = 60
_Credentials = tuple[ForgeKind, str, str]
"""A forge's kind, the URL of its API, and a token."""


class NoForgeError(RefusedError):
    """The user has stored no token for a repository's host."""


@dataclass(frozen=True)
class Remote:
    """A repository on a stored forge. Find it anew for each piece of work, since the token may have been replaced."""

    stored: StoredForge
    repository: Repository
    watcher: Watcher
    """All of a user's remotes that have the same token have the same watcher. Poll it inside `calling`."""
    _client: Forge


@dataclass
class ForgeClients:
    _store: Store
    _secrets: SecretStore
    _connect: Connect
    _clock: Clock

    def __post_init__(self) -> None:
        self._clients: dict[int, dict[_Credentials, tuple[Forge, Watcher]]] = {}
        """Each user's clients. They are kept because they hold cached replies, and know of rate limits."""

    async def find(self, user_id: int, workspace: str, git_url: str) -> Remote:
        """Returns the repository at a git URL. A workspace's own forge wins over the account's. Nothing is sent.

        Raises NoForgeError if no forge is stored for its host, and UsageError if it names no repository there.
        """
        url = GitUrl.parse(git_url)
        # The transaction keeps a `forge set` from coming between the reading of a forge and of its token.
        async with self._store.transaction(write=False):
            forges = await self._store.forges.of(user_id)
            matching = [forge for forge in forges if forge.workspace in ("", workspace) and url.is_on(forge)]
            if not matching:
                host = url.address if url.is_https else url.address.host
                raise NoForgeError(f"no token is stored for {host}", NextCommand("store one with", f"forge set {host}"))
            if len({forge.host for forge in matching}) > 1:
                raise NoForgeError(
                    f"several forges are stored for {url.address.host}", "give the repository's HTTPS URL"
                )
            stored = max(matching, key=lambda forge: forge.workspace)
            credentials = self._credentials_of(stored)
        clients = self._clients.setdefault(user_id, {})
        if credentials not in clients:
            client = self._connect(*credentials)
            clients[credentials] = client, Watcher(client, self._clock)
        client, watcher = clients[credentials]
        return Remote(stored, url.repository_on(stored), watcher, client)

    @asynccontextmanager
    async def calling(self, remote: Remote) -> AsyncIterator[Forge]:
        """Gives the client. A ForgeError that leaves the block is recorded for `forge ls`, and so is a recovery."""
        client = remote._client  # noqa: SLF001  It is private so that no call goes unrecorded.
        succeeded_before = client.traffic.succeeded
        try:
            yield client
            if client.traffic.succeeded > succeeded_before:
                await self._record_success(remote, client)
        except ForgeError as error:
            await self._record_failure(remote, client, error)
            raise

    def failure_from(self, user_id: int, error: ForgeError) -> LastFailure:
        return LastFailure(
            trouble=error.trouble,
            message=self._secrets.mask(user_id, str(error)),
            at=self._clock(),
            until=error.until if isinstance(error, RateLimitedError) else None,
        )

    async def drop_unused(self, user_id: int) -> None:
        """Forgets the clients of tokens that the user no longer has."""
        async with self._store.transaction(write=False):
            in_use = {self._credentials_of(forge) for forge in await self._store.forges.of(user_id)}
        clients = self._clients.get(user_id, {})
        for credentials in clients.keys() - in_use:
            del clients[credentials]

    def _credentials_of(self, forge: StoredForge) -> _Credentials:
        return forge.kind, forge.api, self._secrets.for_the_daemon(forge.user_id, forge.workspace, forge.secret_name)

    async def _current(self, remote: Remote, client: Forge) -> StoredForge | None:
        """Returns the forge's record as it is now, or None if the client's token has been removed or replaced."""
        user_id = remote.stored.user_id
        async with self._store.transaction(write=False):
            forge = await self._store.forges.get(user_id, remote.stored.workspace, remote.stored.host)
            kept = self._clients.get(user_id, {}).get(self._credentials_of(forge)) if forge else None
        return forge if kept and kept[0] is client else None

    async def _record_success(self, remote: Remote, client: Forge) -> None:
        forge = await self._current(remote, client)
        if forge and forge.last_failure and not forge.last_failure.is_over:
            await self._store.forges.set_failure(forge, forge.last_failure.model_copy(update={"is_over": True}))
        if forge and forge.account is None:
            # The forge was out of reach when its token was stored. The caller's work must not fail for this.
            with suppress(ForgeError):
                await self._store.forges.set_account(forge, (await client.account()).login)

    async def _record_failure(self, remote: Remote, client: Forge, error: ForgeError) -> None:
        forge = await self._current(remote, client)
        if forge is None:
            return
        failure = self.failure_from(forge.user_id, error)
        last = forge.last_failure
        # Repeats are seldom written, because each write waits for the disk and every waiting task meets an outage.
        if last is None or last.is_over or last.trouble != failure.trouble or failure.at - last.at >= _RECORD_EVERY:
            await self._store.forges.set_failure(forge, failure)
