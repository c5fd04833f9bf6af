"""What a user has beside boxes: secrets, forges, endpoints, home files, schedules, snapshots and questions."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, Unpack

from hopd.client._control import Control, check_options, encoded, well_formed
from hopd.client._models import Applied, Ask, EndpointInfo, ForgeInfo, HomeInfo, ScheduleInfo, SecretInfo, SnapshotInfo
from hopd.client._options import EndpointOptions, ForgeOptions, ScheduleOptions, SecretOptions


class AsyncSecrets:
    def __init__(self, control: Control) -> None:
        self._control = control

    async def set(self, name: str, value: str | bytes, **options: Unpack[SecretOptions]) -> SecretInfo:
        """Stores a secret. With `hosts`, boxes see a placeholder, and requests to those hosts get the value."""
        check_options(options, SecretOptions, "a secret")
        # The daemon takes off one line ending, which must not be the value's own.
        content = encoded(value) + b"\r\n"
        return SecretInfo._parse(await self._control.call_with_input("secret set", {"name": name, **options}, content))

    async def delete(self, name: str, *, workspace: str | None = None) -> None:
        await self._control.call("secret rm", name=name, workspace=workspace)

    async def list(self) -> list[SecretInfo]:
        return [SecretInfo._parse(secret) for secret in await self._control.call("secret ls")]


class AsyncEndpoints:
    def __init__(self, control: Control) -> None:
        self._control = control

    async def set(self, name: str, url: str, key: str = "", **options: Unpack[EndpointOptions]) -> EndpointInfo:
        """Stores a model server. `api` must be given. Its key never enters a box."""
        check_options(options, EndpointOptions, "an endpoint")
        fields = {"name": name, "url": url, **options}
        return EndpointInfo._parse(await self._control.call_with_input("endpoint set", fields, encoded(key)))

    async def test(self, name: str, *, model: str | None = None, workspace: str | None = None) -> dict[str, Any]:
        """Tries the server. Returns `ok`, and the `findings`."""
        return dict(await self._control.call("endpoint test", name=name, model=model, workspace=workspace))

    async def delete(self, name: str, *, workspace: str | None = None) -> None:
        await self._control.call("endpoint rm", name=name, workspace=workspace)

    async def list(self) -> list[EndpointInfo]:
        return [EndpointInfo._parse(endpoint) for endpoint in await self._control.call("endpoint ls")]


class AsyncForges:
    def __init__(self, control: Control) -> None:
        self._control = control

    async def set(self, host: str, token: str, **options: Unpack[ForgeOptions]) -> ForgeInfo:
        """Tries a token for GitHub, GitLab or Gitea, and stores it. It never enters a box."""
        check_options(options, ForgeOptions, "a forge")
        forge = await self._control.call_with_input("forge set", {"host": host, **options}, encoded(token))
        return ForgeInfo._parse(forge)

    async def delete(self, host: str, *, workspace: str | None = None) -> None:
        await self._control.call("forge rm", host=host, workspace=workspace)

    async def list(self) -> list[ForgeInfo]:
        return [ForgeInfo._parse(forge) for forge in await self._control.call("forge ls")]


class AsyncHome:
    """The files that are laid over the home folder of each new box."""

    def __init__(self, control: Control) -> None:
        self._control = control

    async def set(self, tar: bytes, *, workspace: str | None = None) -> HomeInfo:
        """Replaces the files that were set before, for the account or for that workspace."""
        return HomeInfo._parse(await self._control.call_with_input("home set", {"workspace": workspace}, tar))

    async def delete(self, *, workspace: str | None = None) -> None:
        await self._control.call("home rm", workspace=workspace)

    async def list(self) -> list[HomeInfo]:
        return [HomeInfo._parse(home) for home in await self._control.call("home ls")]


class AsyncSchedules:
    def __init__(self, control: Control) -> None:
        self._control = control

    async def set(self, name: str, file: str | bytes, **options: Unpack[ScheduleOptions]) -> ScheduleInfo:
        """Applies a task file `every` so many seconds, or `at` a time of day."""
        check_options(options, ScheduleOptions, "a schedule")
        schedule = await self._control.call_with_input("schedule set", {"name": name, **options}, encoded(file))
        return ScheduleInfo._parse(schedule)

    async def run(self, name: str) -> list[Applied]:
        return [Applied._parse(box) for box in await self._control.call("schedule run", name=name)]

    async def pause(self, name: str) -> ScheduleInfo:
        return ScheduleInfo._parse(await self._control.call("schedule pause", name=name))

    async def resume(self, name: str) -> ScheduleInfo:
        return ScheduleInfo._parse(await self._control.call("schedule resume", name=name))

    async def delete(self, name: str) -> None:
        await self._control.call("schedule rm", name=name)

    async def list(self) -> list[ScheduleInfo]:
        return [ScheduleInfo._parse(schedule) for schedule in await self._control.call("schedule ls")]


class AsyncSnapshots:
    def __init__(self, control: Control) -> None:
        self._control = control

    async def delete(self, name: str) -> None:
        await self._control.call("snapshot rm", name=name)

    async def list(self) -> list[SnapshotInfo]:
        return [SnapshotInfo._parse(snapshot) for snapshot in await self._control.call("snapshot ls")]


class AsyncAsks:
    def __init__(self, control: Control) -> None:
        self._control = control

    async def answer(self, id: str, text: str) -> None:
        await self._control.call("answer", id=id, answer=well_formed(text))

    async def follow(self) -> AsyncGenerator[Ask, None]:
        """Yields the open questions, and then each new one as it is asked."""
        async with aclosing(self._control.replies("asks", {"follow": True})) as batches:
            async for batch in batches:
                for ask in batch:
                    yield Ask._parse(ask)

    async def list(self) -> list[Ask]:
        return [Ask._parse(ask) for ask in await self._control.call("asks")]
