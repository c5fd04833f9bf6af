"""Finds the image that a name means to a user: a recipe's, their own, or one that an admin has shared."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import anyio

from hopd.catalog.builds import Catalog, StillBuildingError
from hopd.catalog.recipes import tools_recipe
from hopd.catalog.user_builds import UserBuild
from hopd.core.errors import NotFoundError, RefusedError, suggest
from hopd.drivers import Capabilities
from hopd.fleet.base.progress import Progress
from hopd.store.layout import Layout
from hopd.store.queries import Store
from hopd.store.records import UserImage

T = TypeVar("T")
_PAUSE_FOR_A_BUILD = 1


class Chosen(NamedTuple):
    """The image and build that a new box is to be made of."""

    name: str
    build: str
    workspace: str | None = None
    """If set, the only workspace that the image's boxes may be in."""


@dataclass
class ImageIndex:
    _store: Store
    _layout: Layout
    _catalog: Catalog
    _driver: Capabilities

    def __post_init__(self) -> None:
        self.records: list[UserImage] = []

    async def load(self) -> None:
        self.records = await self._store.images.all()

    def visible_to(self, user_id: int, workspace: str | None = None) -> dict[str, UserImage]:
        """Returns the user's own images and the shared ones, by name. Their own hides a shared one of its name.

        With a workspace, the images that were saved in another workspace are left out.
        """
        images = [image for image in self.records if image.shared or image.user_id == user_id]
        if workspace is not None:
            images = [image for image in images if image.workspace in (None, workspace)]
        shared = {image.name: image for image in images if image.shared}
        own = {image.name: image for image in images if not image.shared}
        return shared | own

    def name_of(self, user_id: int, reference: str, workspace: str | None = None) -> str:
        """Returns the name of the image that a name or an alias means. Raises NotFoundError."""
        if recipe := self._catalog.find(reference):
            return recipe.name
        visible = self.visible_to(user_id, workspace)
        if reference not in visible:
            names = [*self._catalog.recipes, *visible]
            hint = suggest(reference, names, f"the images are {', '.join(names[:20])}")
            raise NotFoundError(f"there is no image {reference!r}", hint, field="image")
        return reference

    def choose(self, user_id: int, reference: str, workspace: str | None = None) -> Chosen:
        """Returns what a new box of this image is made of. Raises if this driver cannot run the image."""
        name = self.name_of(user_id, reference, workspace)
        if recipe := self._catalog.find(name):
            if recipe.needs_own_kernel and not self._driver.own_kernel:
                raise RefusedError(f"the image {name} is only for VMs", "the operator can serve with --driver vm")
            return Chosen(name, self._catalog.require(recipe).build)
        image = self.visible_to(user_id, workspace)[name]
        if not self._is_usable(image):
            raise RefusedError(f"the image {name} has no files for this driver", "pull, build or save it again")
        return Chosen(name, self._build_of(image), image.workspace)

    def current_builds(self) -> set[tuple[str, str]]:
        """Returns the name and build of each image that boxes can be made of."""
        catalog = self._catalog
        built_in = map(catalog.current, catalog.recipes.values())
        builds = {(image.name, image.build) for image in built_in if image}
        has_tools = catalog.current(tools_recipe()) is not None
        if has_tools:
            builds |= {(image.name, self._build_of(image)) for image in self.records if self._is_usable(image)}
        return builds

    def describe(self, user_id: int, workspace: str | None) -> list[dict[str, Any]]:
        built_in = self._catalog.describe()
        return built_in + [self.describe_one(image) for image in self.visible_to(user_id, workspace).values()]

    def describe_one(self, image: UserImage) -> dict[str, Any]:
        description = image.origin
        if image.shared:
            description += "; shared"
        elif image.workspace:
            description += f"; for the workspace {image.workspace}"
        is_usable = self._is_usable(image)
        return image.model_dump(include={"name", "agent", "shared", "workspace", "size"}) | {
            "aliases": [],
            "description": description,
            "built": is_usable,
            "state": "built" if is_usable else "not built",
        }

    def _build_of(self, image: UserImage) -> str:
        """Returns the build for a new box of this image. It has the newest tools, and with them the newest agent."""
        return str(UserBuild(image.id, image.agent, self._catalog.require(tools_recipe()).build))

    def _is_usable(self, image: UserImage) -> bool:
        """Returns whether this driver can run the image.

        The image's files may be for another driver, or may have been left out of a backup.
        """
        file = self._layout.image(image.id) / ("root.ext4" if self._driver.own_kernel else "root.tar")
        return self._driver.mounts_tools and file.exists()


async def once_its_image_is_built(make: Callable[[], Awaitable[T]], progress: Progress) -> T:
    """Returns what `make` does. If that needs an image whose first build has not ended, it is tried again until then.

    An image is chosen before anything is stored, so a try that fails for that reason has done nothing.
    """
    has_told = False
    while True:
        try:
            return await make()
        except StillBuildingError as error:
            if not has_told:
                progress(f"{error.message}; waiting for it, which can take a few minutes")
                has_told = True
            await anyio.sleep(_PAUSE_FOR_A_BUILD)
