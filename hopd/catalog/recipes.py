"""What an image is made of."""

import hashlib
import tomllib
from pathlib import Path

from pydantic import BaseModel, ConfigDict

_HERE = Path(__file__).parent
# A wheel carries the recipes beside this file; a checkout has them at its top.
RECIPE_DIR = _HERE / "images" if (_HERE / "images").is_dir() else _HERE.parent.parent / "images"
FINISH_SCRIPT = _HERE / "finish.sh"


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Conda(_Section):
    """Packages from conda-forge, and which of their commands go on the PATH."""

    packages: tuple[str, ...] = ()
    commands: tuple[str, ...] = ()


class Npm(_Section):
    """One npm tarball, unpacked as it is. None of its scripts run."""

    package: str
    version: str
    integrity: str
    commands: tuple[str, ...] = ()


class Recipe(_Section):
    name: str
    description: str
    suite: str
    aliases: tuple[str, ...] = ()
    agent: str | None = None
    packages: tuple[str, ...] = ()
    conda: Conda = Conda()
    npm: tuple[Npm, ...] = ()
    run: tuple[str, ...] = ()

    @property
    def digest(self) -> str:
        """A hash of all that affects the built disk. Comments and descriptions are left out."""
        content = self.model_dump_json(exclude={"name", "description", "aliases"}).encode()
        return hashlib.sha256(content + FINISH_SCRIPT.read_bytes()).hexdigest()[:12]


def load_recipes(folder: Path = RECIPE_DIR) -> dict[str, Recipe]:
    return {path.parent.name: _load(folder, path.parent.name) for path in sorted(folder.glob("*/recipe.toml"))}


def _load(folder: Path, name: str) -> Recipe:
    fields = tomllib.loads((folder / name / "recipe.toml").read_text("utf-8-sig"))
    if "extends" in fields:
        parent = _load(folder, fields.pop("extends")).model_dump(exclude={"name", "description", "aliases"})
        fields = parent | fields | {key: (*parent[key], *fields.get(key, ())) for key in ("packages", "npm", "run")}
    return Recipe(name=name, **fields)
