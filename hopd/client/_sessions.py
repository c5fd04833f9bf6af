"""Conversations with the boxes' agents."""

from collections.abc import AsyncGenerator

from hopd.client._control import Control, well_formed
from hopd.client._errors import NotFoundError
from hopd.client._models import Event, SessionInfo


class AsyncSession:
    def __init__(self, control: Control, id: str) -> None:
        self._control = control
        self._id = id

    def __repr__(self) -> str:
        return f"<session {self._id}>"

    @property
    def id(self) -> str:
        return self._id

    async def send(self, text: str) -> None:
        """Queues a turn, and returns at once."""
        await self._control.call("session send", session=self._id, text=well_formed(text))

    def log(self, *, start: int = 0, follow: bool = False) -> AsyncGenerator[Event, None]:
        """Yields the events from `start` on. With `follow`, it goes on until the session ends."""
        return self._control.events("session log", session=self._id, start=start, follow=follow)

    async def stop(self) -> None:
        await self._control.call("session stop", session=self._id)


class AsyncSessions:
    def __init__(self, control: Control) -> None:
        self._control = control

    async def get(self, id: str) -> AsyncSession:
        if id not in (info.session for info in await self.list()):
            raise NotFoundError(f"there is no session {id!r}", "sessions.list() has yours")
        return AsyncSession(self._control, id)

    async def list(self) -> list[SessionInfo]:
        return [SessionInfo._parse(session) for session in await self._control.call("session ls")]
