"""A user's own images."""

from collections.abc import Callable

from hopd.client._control import Control, format_command
from hopd.client._models import ImageInfo


class AsyncImages:
    """`on_output` is given the progress of a pull or a build, as it comes."""

    def __init__(self, control: Control) -> None:
        self._control = control

    async def pull(
        self,
        name: str,
        reference: str,
        *,
        agent_cli: str | None = None,
        shared: bool = False,
        on_output: Callable[[bytes], None] | None = None,
    ) -> ImageInfo:
        line = format_command("image pull", name, reference, agent_cli=agent_cli, shared=shared)
        return ImageInfo._parse(await self._control.run(line, b"", on_output))

    async def build(
        self,
        name: str,
        tar: bytes = b"",
        *,
        file: str | None = None,
        repo: str | None = None,
        ref: str | None = None,
        agent_cli: str | None = None,
        shared: bool = False,
        on_output: Callable[[bytes], None] | None = None,
    ) -> ImageInfo:
        """From a Dockerfile or a devcontainer.json, in the tar or in the repository."""
        line = format_command("image build", name, file=file, repo=repo, ref=ref, agent_cli=agent_cli, shared=shared)
        return ImageInfo._parse(await self._control.run(line, tar, on_output))

    async def save(self, box: str, name: str, *, agent_cli: str | None = None) -> ImageInfo:
        """From the disk of the box with that name or id."""
        return ImageInfo._parse(await self._control.call("image save", box, name, agent_cli=agent_cli))

    async def delete(self, name: str) -> None:
        await self._control.call("image rm", name)

    async def list(self) -> list[ImageInfo]:
        return [ImageInfo._parse(it) for it in await self._control.call("images")]
