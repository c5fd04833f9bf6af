"""A user's own images."""

from typing import Unpack

from hopd.client._control import Control, OnOutput, check_options
from hopd.client._models import ImageInfo
from hopd.client._options import BuildOptions, PullOptions


class AsyncImages:
    """Makes and lists images. `on_output` is given the progress of a pull or a build, as it comes."""

    def __init__(self, control: Control) -> None:
        self._control = control

    async def pull(
        self, name: str, reference: str, *, on_output: OnOutput | None = None, **options: Unpack[PullOptions]
    ) -> ImageInfo:
        check_options(options, PullOptions, "a pull")
        request = {"name": name, "reference": reference, **options}
        return ImageInfo._parse(await self._control.call_with_input("image pull", request, b"", on_output))

    async def build(
        self, name: str, tar: bytes = b"", *, on_output: OnOutput | None = None, **options: Unpack[BuildOptions]
    ) -> ImageInfo:
        """Builds the Dockerfile or the devcontainer.json of the tar, or of the repository `repo`."""
        check_options(options, BuildOptions, "a build")
        request = {"name": name, **options}
        return ImageInfo._parse(await self._control.call_with_input("image build", request, tar, on_output))

    async def save(self, box: str, name: str, *, agent_cli: str | None = None) -> ImageInfo:
        """Makes an image from the disk of the box with that name or id."""
        return ImageInfo._parse(await self._control.call("image save", box=box, name=name, agent_cli=agent_cli))

    async def delete(self, name: str) -> None:
        await self._control.call("image rm", name=name)

    async def list(self) -> list[ImageInfo]:
        return [ImageInfo._parse(image) for image in await self._control.call("images")]
