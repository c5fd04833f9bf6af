"""The image folder.

    NAME/current -> BUILD
    NAME/BUILD/root.ext4, boot/

A build never changes once it has its name. A box remembers the build it was made from, and a rebuild only moves
the link.
"""

import fcntl
from pathlib import Path
from typing import Any, Literal

from hopd.catalog.image import Image as Image
from hopd.catalog.recipes import Recipe, load_recipes
from hopd.errors import NotFoundError, UnavailableError, suggest


class Catalog:
    def __init__(self, folder: Path, recipes: dict[str, Recipe] | None = None) -> None:
        self.folder = folder
        self.recipes = load_recipes() if recipes is None else recipes

    def recipe(self, name: str) -> Recipe:
        known = {alias: recipe for recipe in self.recipes.values() for alias in (recipe.name, *recipe.aliases)}
        if name not in known:
            raise NotFoundError(
                f"there is no image {name!r}", suggest(name, known, f"the images are {', '.join(self.recipes)}")
            )
        return known[name]

    def image(self, name: str, build: str) -> Image:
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
                f"on the daemon's host, run: hopd catalog build {recipe.name}",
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
