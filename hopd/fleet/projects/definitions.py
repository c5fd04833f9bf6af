"""Stores a project's options, and reads them back. They are sealed, since a set-up or a URL may hold a secret."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from hopd.api.projects import ProjectOptions
from hopd.core.errors import NotFoundError, suggest
from hopd.fleet.accounts.principal import Principal, Scope
from hopd.fleet.accounts.secrets import SecretStore
from hopd.fleet.base.repo_urls import without_login
from hopd.store.project_records import Project
from hopd.store.queries import Store
from hopd.store.sealing import Sealer, project_place

PROJECT_LABEL = "project"
"""The label that a project's boxes have. `usage` and the spending caps go by it."""

FindProject = Callable[[str], ProjectOptions]
"""Returns the options of the project with that name, or raises NotFoundError."""


@dataclass
class ProjectDefinitions:
    _store: Store
    _secrets: SecretStore
    _sealer: Sealer

    async def visible_to(self, who: Principal) -> dict[str, Project]:
        """Returns the projects that the caller may see and use, by name."""
        projects = await self._store.projects.of(who.user_id)
        return {project.name: project for project in projects if _is_within(project, who.scope)}

    async def find(self, who: Principal, name: str) -> Project:
        return _named(name, await self.visible_to(who))

    async def finder(self, who: Principal) -> FindProject:
        """Returns a function for a whole task file, which opens each project only once."""
        projects = await self.visible_to(who)
        return cache(lambda name: self.options_of(_named(name, projects)))

    def options_of(self, project: Project) -> ProjectOptions:
        """Returns the project's options. Its tasks start from the branch that their pull requests are for."""
        options = ProjectOptions.model_validate(self._keys_of(project))
        if options.repo and options.ref is None:
            options.ref = options.pr_base
        return options

    def seal(self, user_id: int, name: str, keys: dict[str, Any]) -> bytes:
        return self._sealer.seal(json.dumps(keys).encode(), project_place(user_id, name))

    def masked_keys_of(self, project: Project) -> dict[str, Any]:
        """Returns the keys of the project's file as they may be shown."""
        keys = self._keys_of(project)
        if "repo" in keys:
            keys["repo"] = without_login(keys["repo"])
        return {name: self._masked(project.user_id, value) for name, value in keys.items()}

    def _keys_of(self, project: Project) -> dict[str, Any]:
        keys: dict[str, Any] = json.loads(
            self._sealer.open(project.sealed, project_place(project.user_id, project.name))
        )
        return keys

    def _masked(self, user_id: int, value: Any) -> Any:
        if isinstance(value, str):
            return self._secrets.mask(user_id, value)
        if isinstance(value, list):
            return [self._masked(user_id, item) for item in value]
        if isinstance(value, dict):
            return {key: self._masked(user_id, item) for key, item in value.items()}
        return value


def _is_within(project: Project, scope: Scope) -> bool:
    """A project's file and its repository are for those whose boxes are, or may be, the project's."""
    if scope.box_id or scope.parent_id or scope.workspace not in (None, project.workspace):
        return False
    return not scope.labels or scope.labels.get(PROJECT_LABEL) == project.name


def _named(name: str, projects: dict[str, Project]) -> Project:
    if name.lower() not in projects:
        hint = suggest(name, projects, "project ls lists them, and project set makes one")
        raise NotFoundError(f"there is no project {name[:60]!r}", hint, field="project")
    return projects[name.lower()]
