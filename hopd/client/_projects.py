"""Projects."""

from hopd.client._control import Control, OnOutput, encoded
from hopd.client._models import ProjectInfo


class AsyncProjects:
    def __init__(self, control: Control) -> None:
        self._control = control

    async def set(self, name: str, file: str | bytes, *, workspace: str | None = None) -> ProjectInfo:
        """Stores or replaces a project, given the content of its TOML file."""
        request = {"name": name, "workspace": workspace}
        return ProjectInfo._parse(await self._control.call_with_input("project set", request, encoded(file)))

    async def get(self, name: str) -> ProjectInfo:
        return ProjectInfo._parse(await self._control.call("project show", name=name))

    async def refresh(self, name: str, *, on_output: OnOutput | None = None) -> ProjectInfo:
        """Prepares the project's machine again. `on_output` is given the set-up's output, as it comes."""
        return ProjectInfo._parse(
            await self._control.call_with_input("project refresh", {"name": name}, b"", on_output)
        )

    async def delete(self, name: str) -> None:
        await self._control.call("project rm", name=name)

    async def list(self) -> list[ProjectInfo]:
        return [ProjectInfo._parse(project) for project in await self._control.call("project ls")]
