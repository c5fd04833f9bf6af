"""Reads a devcontainer.json, and the entries of the same form that an image has in its label."""

import hashlib
import json
import os
import re
from dataclasses import dataclass
from typing import Any

from box_guest.images.compose import Compose
from box_guest.images.devcontainer_keys import check_entry, check_file, mount_options
from box_guest.protocol.failure import CommandError
from box_guest.protocol.text import decode

METADATA_LABEL = "devcontainer.metadata"
DEFAULT_IMAGE = "mcr.microsoft.com/devcontainers/base:ubuntu"
_MAX_SIZE = 1024 * 1024
_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_TRAILING_COMMA = re.compile(rf"({_STRING})|,(?=\s*+[]}}])")
_VARIABLE = re.compile(r"\$\{(\w+)(?::([^:{}]*)(?::([^{}]*))?)?\}")


@dataclass(frozen=True)
class Entry:
    """The settings from one source: the image, a feature, or the project's file."""

    origin: str
    fields: dict[str, Any]


class Devcontainer:
    def __init__(self, path: str, project: str) -> None:
        """`project` is the name of the project's folder. Raises CommandError if the file asks for what hopd lacks."""
        self.path = path
        self.fields = _parse(path)
        self.editor_keys = check_file(path, self.fields)
        """The keys in the file that have no bearing on an image."""
        self._project = project
        self.clone = self.workspace = f"/workspaces/{project}"
        """Where the project is in the image, and the folder in which commands start."""
        self.compose: Compose | None = None
        self._place_the_project()

    def read_compose_files(self) -> None:
        """Reads those that the file names, if any. initializeCommand runs before this, since it may write one."""
        named = self.fields.get("dockerComposeFile")
        if not named:
            return
        folder = os.path.dirname(self.path)
        names = [named] if isinstance(named, str) else named
        files = [os.path.join(folder, self.expanded(name, local=os.getcwd())) for name in names]
        wanted = self.fields.get("runServices")
        self.compose = Compose(files, self.fields["service"], wanted and list(map(str, wanted)))
        if place := self.compose.place_of_the_project(self._project):
            self.clone = self._folder("the volume of the project", place)
            if not f"{self.workspace}/".startswith(f"{self.clone}/"):
                self.workspace = self.clone

    def _place_the_project(self) -> None:
        clone = None
        if self.fields.get("workspaceMount"):
            mount = mount_options(self.fields["workspaceMount"])
            if mount.get("source", "").rstrip("/") != "${localWorkspaceFolder}" or not mount.get("target"):
                raise CommandError(
                    f"{self.path}: workspaceMount is supported only for the project's own folder",
                    "write it as source=${localWorkspaceFolder},target=/FOLDER,type=bind",
                )
            clone = self._folder("workspaceMount", mount["target"])
        workspace = self._folder("workspaceFolder", self.fields.get("workspaceFolder") or clone or self.clone)
        # With no workspaceMount, a folder that is deeper in /workspaces is a part of the project.
        usual_place = re.match("/workspaces/[^/]+", workspace)
        self.clone = clone or (usual_place[0] if usual_place else workspace)
        self.workspace = workspace

    def _folder(self, key: str, value: str) -> str:
        folder = os.path.normpath(self.expanded(value))
        if not folder.startswith("/") or not folder.strip("/"):
            raise CommandError(f"{self.path}: {key} must name a folder under /", "write it as /workspaces/app")
        return folder

    @property
    def image(self) -> str | None:
        """The image to start from, or None if a Dockerfile makes that."""
        if self.compose:
            return self.compose.main.image
        if self.fields.get("build", {}).get("dockerfile") or self.fields.get("dockerFile"):
            return None
        return self.expanded(self.fields.get("image", "")) or DEFAULT_IMAGE

    def build_words(self) -> tuple[str, str, list[str]]:
        """Returns the arguments for `Buildah.build`: the Dockerfile, its context, and more options."""
        if self.compose:
            return self.compose.main.build_words()
        folder = os.path.dirname(self.path)
        build = self.fields.get("build", {})
        dockerfile = self.expanded(build.get("dockerfile") or self.fields["dockerFile"], local=os.getcwd())
        context = self.expanded(build.get("context", self.fields.get("context", ".")), local=os.getcwd())
        options = [f"--build-arg={key}={self.expanded(value)}" for key, value in build.get("args", {}).items()]
        options += map(self.expanded, build.get("options", []))
        if build.get("target"):
            options.append(f"--target={self.expanded(build['target'])}")
        return os.path.join(folder, dockerfile), os.path.join(folder, context), options

    def entries(self, labels: dict[str, str]) -> list[Entry]:
        """Returns the entries in an image's label, and then the file's own. Raises CommandError as the file's would."""
        try:
            listed = json.loads(labels.get(METADATA_LABEL) or "[]")
        except (ValueError, RecursionError):
            listed = None
        if isinstance(listed, dict):
            listed = [listed]
        if not isinstance(listed, list) or not all(isinstance(fields, dict) for fields in listed):
            raise CommandError(f"the image's label {METADATA_LABEL} is not a JSON list of objects", "correct it")
        entries = []
        for fields in listed:
            origin = f"the feature {fields['id']}" if "id" in fields else f"the image's label {METADATA_LABEL}"
            entry = Entry(origin, {key: value for key, value in fields.items() if value is not None})
            check_entry(entry.origin, entry.fields)
            entries.append(entry)
        if self.compose:
            entries.append(Entry(self.compose.main.origin, self.compose.main_settings()))
        return [*entries, Entry(self.path, self.fields)]

    def expanded(self, value: object, env: dict[str, str] | None = None, local: str | None = None) -> str:
        """Returns a value as text, with its `${...}` variables replaced.

        `env` is the container's variables, and `local` the project's folder in the builder, where that is meant.
        The owner's own machine is out of reach, so that machine's variables take their defaults.
        """
        known = {
            "localWorkspaceFolder": local or self.clone,
            "localWorkspaceFolderBasename": self._project,
            "containerWorkspaceFolder": self.workspace,
            "containerWorkspaceFolderBasename": os.path.basename(self.workspace),
            "devcontainerId": hashlib.sha256(self._project.encode()).hexdigest()[:52],
        }

        def replace(match: re.Match[str]) -> str:
            kind, name, default = match.groups("")
            if kind == "containerEnv":
                return (env or {}).get(name, default)
            return default if kind in ("localEnv", "env") else known.get(kind, match[0])

        return _VARIABLE.sub(replace, value if isinstance(value, str) else json.dumps(value))


def _parse(path: str) -> dict[str, Any]:
    """Reads a JSON object that may have comments and trailing commas, and returns the fields that are not null."""
    with open(path, "rb") as file:
        data = file.read(_MAX_SIZE + 1)
    if len(data) > _MAX_SIZE:
        raise CommandError(f"{path} is over 1 MiB", "shorten it")
    try:
        # Both patterns also match whole strings, as group 1, and those are kept. Comments and commas become spaces, and
        # line breaks stay, so that an error has the right line.
        text = _COMMENT.sub(lambda match: match[1] or re.sub(".", " ", match[0]), decode(data, "strict"))
        fields = json.loads(_TRAILING_COMMA.sub(lambda match: match[1] or " ", text))
    except (ValueError, RecursionError) as error:
        raise CommandError(f"{path} is not valid: {error}", "correct it") from None
    if not isinstance(fields, dict):
        raise CommandError(f"{path} is not an object", "start it with {")
    return {key: value for key, value in fields.items() if value is not None}
