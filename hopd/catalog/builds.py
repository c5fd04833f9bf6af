"""The image folder.

    NAME/current -> BUILD
    NAME/BUILD/root.ext4, boot/, tools -> ../../tools/BUILD
    tools/BUILD/root.ext4, boot/, and for each agent AGENT/root.ext4, which has the agent too

A build never changes once it has its name. A box remembers the build it was made from, and a rebuild only moves
the link.
"""

import fcntl
from pathlib import Path
from typing import Any, Literal

from hopd.catalog.image import Image as Image
from hopd.catalog.recipes import TOOLS, Recipe, load_recipes
from hopd.catalog.user_builds import UserBuild
from hopd.core.errors import NotFoundError, UnavailableError, suggest


class Catalog:
    def __init__(self, folder: Path, recipes: dict[str, Recipe] | None = None, users: Path | None = None) -> None:
        """`users` is the folder of users' images."""
        self.folder, self._users = folder, users or folder
        self.recipes = load_recipes() if recipes is None else recipes

    def find(self, name: str) -> Recipe | None:
        return self.recipes.get(name) or next((it for it in self.recipes.values() if name in it.aliases), None)

    def recipe(self, name: str) -> Recipe:
        if (found := self.find(name)) is None:
            hint = suggest(name, self.recipes, f"the images are {', '.join(self.recipes)}")
            raise NotFoundError(f"there is no image {name!r}", hint)
        return found

    def agent_of(self, name: str, build: str) -> str | None:
        """An operator's recipe may be gone, while its boxes are not."""
        found = UserBuild.parse(build) or self.find(name)
        return found.agent if found else None

    def image(self, name: str, build: str) -> Image:
        if it := UserBuild.parse(build):
            return Image(name, build, self._users / it.image_id, self.folder / TOOLS / it.tools / it.agent)
        return Image(name, build, self.folder / name / build)

    def current(self, recipe: Recipe) -> Image | None:
        link = self.folder / recipe.name / "current"
        return self.image(recipe.name, link.readlink().name) if (link / "root.ext4").exists() else None

    def require(self, recipe: Recipe) -> Image:
        image = self.current(recipe)
        if image is None and self._is_being_built(recipe):
            raise UnavailableError(f"the image {recipe.name} is still being built", "try again in a few minutes")
        if image is None:
            raise UnavailableError(
                f"the image {recipe.name} is not built yet",
                f"on the daemon's host, run: hopd catalog build {'base' if recipe.name == TOOLS else recipe.name}",
            )
        return image

    def lock_file(self, recipe: Recipe) -> Path:
        """Locked for as long as the image is being built."""
        return self.folder / recipe.name / ".lock"

    def _is_being_built(self, recipe: Recipe) -> bool:
        try:
            with open(self.lock_file(recipe)) as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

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
