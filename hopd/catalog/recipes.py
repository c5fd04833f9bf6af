"""What an image is made of."""

import hashlib
import re
import tomllib
from functools import cache
from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError

from hopd.core.errors import UsageError

_HERE = Path(__file__).parent
# A wheel carries the recipes beside this file; a checkout has them at its top.
RECIPE_DIR = _HERE / "images" if (_HERE / "images").is_dir() else _HERE.parent.parent / "images"
FINISH_SCRIPT, TOOLS_SCRIPT = _HERE / "finish.sh", _HERE / "tools.sh"
TOOLS = "tools"
AGENTS = {"claude-code": "claude", "codex": "codex"}
"""Each has a built-in image of its name, and this command."""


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
    needs_own_kernel: bool = False
    tools: str = ""
    """The digest of the tools that go with it."""

    @property
    def digest(self) -> str:
        """A hash of all that affects the built disk. Comments and descriptions are left out."""
        content = self.model_dump_json(exclude={"name", "description", "aliases"}).encode()
        scripts = FINISH_SCRIPT.read_bytes() + TOOLS_SCRIPT.read_bytes()
        return hashlib.sha256(content + scripts).hexdigest()[:12]


def load_recipes(operators: Path | None = None) -> dict[str, Recipe]:
    """The built-in ones, and those in the operator's folder, which may extend them."""
    paths = _paths_in(RECIPE_DIR)
    for name, path in _paths_in(operators).items() if operators else ():
        if name in paths or not re.fullmatch("[a-z0-9][a-z0-9_-]{0,39}", name):
            raise UsageError(f"{path.parent} cannot be an image's name", "use one that is free, in lower case")
        paths[name] = path
    if operators and len(paths) == len(_paths_in(RECIPE_DIR)):
        raise UsageError(f"--recipes {operators} has no recipe", "put each in NAME/recipe.toml there")
    tools = {"tools": tools_recipe().digest}
    return {name: _load(paths, name).model_copy(update=tools) for name in paths if name != TOOLS}


@cache
def tools_recipe() -> Recipe:
    """It has every agent, at the version that the agent's own image pins."""
    paths = _paths_in(RECIPE_DIR)
    agents = tuple(package for name in AGENTS for package in _load(paths, name).npm)
    return _load(paths, TOOLS).model_copy(update={"npm": agents})


def _paths_in(folder: Path) -> dict[str, Path]:
    return {path.parent.name: path for path in sorted(folder.glob("*/recipe.toml"))}


def _load(paths: dict[str, Path], name: str) -> Recipe:
    others, path = {other: it for other, it in paths.items() if other != name}, paths[name]
    try:
        fields = tomllib.loads(path.read_text("utf-8-sig"))
        if "extends" not in fields:
            return Recipe.model_validate(fields | {"name": name})
        if str(extended := fields.pop("extends")) not in others:
            raise ValueError(f"it cannot extend {extended!r}")
        parent = _load(others, extended)
        own = Recipe.model_validate({"suite": parent.suite} | fields | {"name": name})
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(f"{path}: {'.'.join(map(str, first['loc']))}: {first['msg'].lower()}", "correct it") from None
    except ValueError as error:
        raise UsageError(f"{path}: {error}", "correct it") from None
    conda = Conda(**{key: (*getattr(parent.conda, key), *getattr(own.conda, key)) for key in Conda.model_fields})
    added = {key: (*getattr(parent, key), *getattr(own, key)) for key in ("packages", "npm", "run")}
    inherited = {key: getattr(own, key) or getattr(parent, key) for key in ("agent", "needs_own_kernel")}
    return own.model_copy(update=added | inherited | {"conda": conda})
