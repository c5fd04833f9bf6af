"""Finds builds in the image folder, which is laid out like this:

    NAME/current -> BUILD
    NAME/BUILD/root.ext4, boot/, tools -> ../../tools/BUILD
    tools/BUILD/root.ext4, boot/, and AGENT/root.ext4, which has that agent too
    agents/AGENT-VERSION.tar, for the boxes that lack that agent

A build never changes once it has its name. A box remembers the build it was made from, and a rebuild only moves
the link.
"""

import fcntl
from pathlib import Path
from typing import Any, Literal

from box_guest.agents.manifests import AGENTS, Manifest
from hopd.catalog.image import Image as Image
from hopd.catalog.recipes import PACKS, TOOLS, Recipe, load_recipes
from hopd.catalog.user_builds import UserBuild
from hopd.core.errors import NotFoundError, UnavailableError, suggest


class StillBuildingError(UnavailableError):
    """The image's first build is under way, or is waiting for another image's."""


class Catalog:
    """The recipes that the daemon knows, and their builds in the image folder."""

    def __init__(self, folder: Path, recipes: dict[str, Recipe] | None = None, users: Path | None = None) -> None:
        """`users` is the folder of users' images."""
        self.folder = folder
        self._user_images = users or folder
        self.recipes = load_recipes() if recipes is None else recipes

    def find(self, name: str) -> Recipe | None:
        """Returns the recipe with this name or alias, or None."""
        if name in self.recipes:
            return self.recipes[name]
        return next((recipe for recipe in self.recipes.values() if name in recipe.aliases), None)

    def recipe(self, name: str) -> Recipe:
        """Returns the recipe with this name or alias, or raises NotFoundError."""
        recipe = self.find(name)
        if recipe is None:
            hint = suggest(name, self.recipes, f"the images are {', '.join(self.recipes)}")
            raise NotFoundError(f"there is no image {name!r}", hint)
        return recipe

    def agent_of(self, name: str, build: str) -> str | None:
        """Returns the agent of an image, or None if it has none.

        An unknown image gives None too, since an operator's recipe may be removed while its boxes remain.
        """
        if user_build := UserBuild.parse(build):
            return user_build.agent
        recipe = self.find(name)
        return recipe.agent if recipe else None

    def has_agent(self, name: str, build: str, agent: str) -> bool:
        """Returns whether a box of this image starts with the agent, and so needs no pack."""
        if user_build := UserBuild.parse(build):
            return agent == user_build.agent and (self.folder / TOOLS / user_build.tools / agent).is_dir()
        return agent == self.agent_of(name, build)

    def pack(self, agent: Manifest) -> Path:
        return self.folder / PACKS / f"{agent.pack}.tar"

    def packs(self) -> dict[str, Path]:
        return {agent.pack: self.pack(agent) for agent in AGENTS.values()}

    def agents_without_a_pack(self) -> list[Manifest]:
        return [agent for agent in AGENTS.values() if not self.pack(agent).exists()]

    def image(self, name: str, build: str) -> Image:
        """Returns one build of a recipe or of a user's image. It does not check that the files exist."""
        if user_build := UserBuild.parse(build):
            tools_folder = self.folder / TOOLS / user_build.tools
            if self.has_agent(name, build, user_build.agent):
                tools_folder /= user_build.agent
            return Image(name, build, self._user_images / user_build.image_id, tools_folder)
        return Image(name, build, self.folder / name / build)

    def current(self, recipe: Recipe) -> Image | None:
        """Returns the recipe's latest build, even if it is outdated, or None if there is no build."""
        link = self.folder / recipe.name / "current"
        if not (link / "root.ext4").exists():
            return None
        return self.image(recipe.name, link.readlink().name)

    def require(self, recipe: Recipe) -> Image:
        """Returns the recipe's latest build, or raises UnavailableError if there is none."""
        image = self.current(recipe)
        if image is None and self._is_being_built(recipe):
            raise StillBuildingError(f"the image {recipe.name} is still being built", "try again in a few minutes")
        if image is None:
            name_to_build = "base" if recipe.name == TOOLS else recipe.name
            raise UnavailableError(
                f"the image {recipe.name} is not built yet",
                f"on the daemon's host, run: hopd catalog build {name_to_build}",
            )
        return image

    def lock_file(self, recipe: Recipe) -> Path:
        """Returns the file that is locked for as long as the image is being built."""
        return self.folder / recipe.name / ".lock"

    def queue_file(self, recipe: Recipe) -> Path:
        """Returns the file that is locked for as long as a process lives that is going to build the image."""
        return self.folder / recipe.name / ".queued"

    def _is_being_built(self, recipe: Recipe) -> bool:
        return _is_locked(self.lock_file(recipe)) or _is_locked(self.queue_file(recipe))

    def state(self, recipe: Recipe) -> Literal["built", "outdated", "not built"]:
        image = self.current(recipe)
        if image is None:
            return "not built"
        return "built" if image.build.startswith(recipe.digest) else "outdated"

    def describe(self) -> list[dict[str, Any]]:
        return [
            recipe.model_dump(include={"name", "aliases", "agent", "description"})
            | {"built": self.current(recipe) is not None, "state": self.state(recipe)}
            for recipe in self.recipes.values()
        ]


def _is_locked(path: Path) -> bool:
    try:
        with open(path) as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
