"""Finds the image that a name means to a user: a recipe's, their own, or one that an admin has shared."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from hopd.catalog.builds import Catalog
from hopd.catalog.recipes import tools_recipe
from hopd.catalog.user_builds import UserBuild
from hopd.core.errors import NotFoundError, RefusedError, suggest
from hopd.drivers import Capabilities
from hopd.store.layout import Layout
from hopd.store.queries import Store
from hopd.store.records import UserImage


class Chosen(NamedTuple):
    name: str
    build: str
    workspace: str | None = None
    """The only one that its boxes may be in."""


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
        """By name. Their own hides a shared one. With a workspace, those saved in another are left out."""
        theirs = (it for it in self.records if it.shared or it.user_id == user_id)
        found = (it for it in theirs if workspace is None or it.workspace in (None, workspace))
        return {it.name: it for it in sorted(found, key=lambda it: not it.shared)}

    def name_of(self, user_id: int, given: str, workspace: str | None = None) -> str:
        """For an alias too."""
        if recipe := self._catalog.find(given):
            return recipe.name
        if given not in (own := self.visible_to(user_id, workspace)):
            names = [*self._catalog.recipes, *own]
            raise NotFoundError(
                f"there is no image {given!r}", suggest(given, names, f"the images are {', '.join(names[:20])}")
            )
        return given

    def choose(self, user_id: int, given: str, workspace: str | None = None) -> Chosen:
        """What a new box is made of."""
        if recipe := self._catalog.find(name := self.name_of(user_id, given, workspace)):
            if recipe.needs_own_kernel and not self._driver.own_kernel:
                raise RefusedError(f"the image {name} is only for VMs", "the operator can serve with --driver vm")
            return Chosen(name, self._catalog.require(recipe).build)
        if not self._is_usable(image := self.visible_to(user_id, workspace)[name]):
            raise RefusedError(f"the image {name} has no files for this driver", "pull, build or save it again")
        return Chosen(name, self._build_of(image), image.workspace)

    def current_builds(self) -> set[tuple[str, str]]:
        """The name and build of each image that boxes can be made of."""
        catalog = self._catalog
        found = {(it.name, it.build) for it in map(catalog.current, catalog.recipes.values()) if it}
        has_tools = catalog.current(tools_recipe()) is not None
        return found | {(it.name, self._build_of(it)) for it in self.records if has_tools and self._is_usable(it)}

    def describe(self, user_id: int, workspace: str | None) -> list[dict[str, Any]]:
        return self._catalog.describe() + [self.describe_one(it) for it in self.visible_to(user_id, workspace).values()]

    def describe_one(self, it: UserImage) -> dict[str, Any]:
        scope = "; shared" if it.shared else f"; for the workspace {it.workspace}" if it.workspace else ""
        return it.model_dump(include={"name", "agent", "shared", "workspace", "size"}) | {
            "aliases": [],
            "description": it.origin + scope,
            "built": self._is_usable(it),
            "state": "built" if self._is_usable(it) else "not built",
        }

    def _build_of(self, image: UserImage) -> str:
        """New boxes get the newest tools, and with them the newest agent."""
        return str(UserBuild(image.id, image.agent, self._catalog.require(tools_recipe()).build))

    def _is_usable(self, image: UserImage) -> bool:
        """Its files may be for another driver, or have been left out of a backup."""
        file = self._layout.image(image.id) / ("root.ext4" if self._driver.own_kernel else "root.tar")
        return self._driver.mounts_tools and file.exists()
