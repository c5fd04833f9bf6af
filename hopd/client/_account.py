"""What a user has beside boxes: secrets, home files, snapshots and questions."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from hopd.client._control import Control, format_command
from hopd.client._models import Ask, HomeInfo, SecretInfo, SnapshotInfo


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
    ) -> SecretInfo:
        """With `hosts`, boxes see a placeholder, and requests to those hosts get the value."""
        line = format_command("secret set", name, workspace=workspace, host=hosts, in_box=in_box)
        data = value.encode() if isinstance(value, str) else value
        # The daemon takes off one line ending, which must not be the value's own.
        return SecretInfo._parse(await self._control.run(line, data + b"\r\n"))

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
