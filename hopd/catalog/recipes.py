"""What an image is made of."""

import hashlib
import re
import tomllib
from functools import cache
from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError

from box_guest.agents.manifests import AGENTS, DEFAULT_AGENT, Manifest
from hopd.core.errors import UsageError

_HERE = Path(__file__).parent
# A wheel carries the recipes beside this file; a checkout has them at its top.
RECIPE_DIR = _HERE / "images" if (_HERE / "images").is_dir() else _HERE.parent.parent / "images"
FINISH_SCRIPT = _HERE / "finish.sh"
TOOLS_SCRIPT = _HERE / "tools.sh"
TOOLS = "tools"
PACKS = "agents"
"""Stands for the archives of the agents, both in `hopd catalog build` and in the image folder."""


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


def package_of(agent: Manifest) -> Npm:
    return Npm(package=agent.package, version=agent.version, integrity=agent.integrity, commands=(agent.program,))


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
    """The digest of the tools that go with this image."""

    @property
    def digest(self) -> str:
        """A hash of all that affects the built disk. Comments and descriptions are left out."""
        content = self.model_dump_json(exclude={"name", "description", "aliases"}).encode()
        scripts = FINISH_SCRIPT.read_bytes() + TOOLS_SCRIPT.read_bytes()
        return hashlib.sha256(content + scripts).hexdigest()[:12]


def load_recipes(operators: Path | None = None) -> dict[str, Recipe]:
    """Returns the built-in recipes by name, with those in the operator's folder, which may extend them."""
    paths = _paths_in(RECIPE_DIR)
    if operators:
        operator_paths = _paths_in(operators)
        if not operator_paths:
            raise UsageError(f"--recipes {operators} has no recipe", "put each in NAME/recipe.toml there")
        for name, path in operator_paths.items():
            if name in (*paths, PACKS) or not re.fullmatch("[a-z0-9][a-z0-9_-]{0,39}", name):
                raise UsageError(f"{path.parent} cannot be an image's name", "use one that is free, in lower case")
            paths[name] = path
    tools_digest = tools_recipe().digest
    return {name: _load(paths, name).model_copy(update={"tools": tools_digest}) for name in paths if name != TOOLS}


@cache
def tools_recipe() -> Recipe:
    """Returns the recipe of hopd's tools. It has the default agent, for users' images."""
    return _load(_paths_in(RECIPE_DIR), TOOLS).model_copy(update={"npm": (package_of(AGENTS[DEFAULT_AGENT]),)})


def _paths_in(folder: Path) -> dict[str, Path]:
    return {path.parent.name: path for path in sorted(folder.glob("*/recipe.toml"))}


def _load(paths: dict[str, Path], name: str) -> Recipe:
    """Reads the named recipe, and merges it with the one that it extends. Raises UsageError if either is invalid."""
    path = paths[name]
    # A parent is looked up without this recipe, so that a cycle of `extends` ends in an error.
    others = {other_name: other_path for other_name, other_path in paths.items() if other_name != name}
    try:
        fields = tomllib.loads(path.read_text("utf-8-sig"))
        if "extends" not in fields:
            return Recipe.model_validate(fields | {"name": name})
        parent_name = fields.pop("extends")
        if str(parent_name) not in others:
            raise ValueError(f"this recipe cannot extend {parent_name!r}")
        parent = _load(others, parent_name)
        own = Recipe.model_validate({"suite": parent.suite} | fields | {"name": name})
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        raise UsageError(f"{path}: {field}: {first['msg'].lower()}", "correct it") from None
    except ValueError as error:
        raise UsageError(f"{path}: {error}", "correct it") from None
    if own.agent and path.is_relative_to(RECIPE_DIR):
        own = own.model_copy(update={"npm": (*own.npm, package_of(AGENTS[own.agent]))})
    return _extend(parent, own)


def _extend(parent: Recipe, own: Recipe) -> Recipe:
    """Returns `own` with its parent's packages and steps before its own, and with what else it inherits."""
    conda = Conda(
        packages=parent.conda.packages + own.conda.packages,
        commands=parent.conda.commands + own.conda.commands,
    )
    return own.model_copy(
        update={
            "packages": parent.packages + own.packages,
            "npm": parent.npm + own.npm,
            "run": parent.run + own.run,
            "agent": own.agent or parent.agent,
            "needs_own_kernel": own.needs_own_kernel or parent.needs_own_kernel,
            "conda": conda,
        }
    )
