"""What a user has beside boxes: secrets, home files, schedules, snapshots and questions."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from hopd.client._control import Control, duration, encoded, format_command
from hopd.client._models import Applied, Ask, HomeInfo, ScheduleInfo, SecretInfo, SnapshotInfo


class AsyncSecrets:
    def __init__(self, control: Control) -> None:
        self._control = control

    async def set(
        self,
        name: str,
        value: str | bytes,
        *,
        workspace: str | None = None,
        hosts: Sequence[str] = (),
        in_box: bool = False,
        git_only: bool = False,
        query: str | None = None,
    ) -> SecretInfo:
        """With `hosts`, boxes see a placeholder, and requests to those hosts get the value."""
        line = format_command(
            "secret set", name, workspace=workspace, host=hosts, in_box=in_box, git_only=git_only, query=query
        )
        # The daemon takes off one line ending, which must not be the value's own.
        return SecretInfo._parse(await self._control.run(line, encoded(value) + b"\r\n"))

    async def delete(self, name: str, *, workspace: str | None = None) -> None:
        await self._control.call("secret rm", name, workspace=workspace)

    async def list(self) -> list[SecretInfo]:
        return [SecretInfo._parse(it) for it in await self._control.call("secret ls")]


class AsyncHome:
    """The files that are laid over the home folder of each new box."""

    def __init__(self, control: Control) -> None:
        self._control = control

    async def set(self, tar: bytes, *, workspace: str | None = None) -> HomeInfo:
        """Replaces those that were set before, for the account or for that workspace."""
        return HomeInfo._parse(await self._control.run(format_command("home set", workspace=workspace), tar))

    async def delete(self, *, workspace: str | None = None) -> None:
        await self._control.call("home rm", workspace=workspace)

    async def list(self) -> list[HomeInfo]:
        return [HomeInfo._parse(it) for it in await self._control.call("home ls")]


class AsyncSchedules:
    def __init__(self, control: Control) -> None:
        self._control = control

    async def set(
        self,
        name: str,
        file: str | bytes,
        *,
        every: float | None = None,
        at: str | None = None,
        days: str | None = None,
        tz: str | None = None,
    ) -> ScheduleInfo:
        """Applies a task file every so many seconds, or at a time of day."""
        line = format_command("schedule set", name, every=duration(every, "every"), at=at, days=days, tz=tz)
        return ScheduleInfo._parse(await self._control.run(line, encoded(file)))

    async def run(self, name: str) -> list[Applied]:
        return [Applied._parse(it) for it in await self._control.call("schedule run", name)]

    async def delete(self, name: str) -> None:
        await self._control.call("schedule rm", name)

    async def list(self) -> list[ScheduleInfo]:
        return [ScheduleInfo._parse(it) for it in await self._control.call("schedule ls")]


class AsyncSnapshots:
    def __init__(self, control: Control) -> None:
        self._control = control

    async def delete(self, name: str) -> None:
        await self._control.call("snapshot rm", name)

    async def list(self) -> list[SnapshotInfo]:
        return [SnapshotInfo._parse(it) for it in await self._control.call("snapshot ls")]


class AsyncAsks:
    def __init__(self, control: Control) -> None:
        self._control = control

    async def answer(self, id: str, text: str) -> None:
        await self._control.call_with_text(text, "answer", id)

    async def follow(self) -> AsyncGenerator[Ask, None]:
        """The open questions, and then each new one as it is asked."""
        async with aclosing(self._control.replies(format_command("asks", follow=True))) as batches:
            async for batch in batches:
                for ask in batch:
                    yield Ask._parse(ask)

    async def list(self) -> list[Ask]:
        return [Ask._parse(it) for it in await self._control.call("asks")]
