"""Reads a devcontainer.json, as far as it describes an image."""

import json
import os
import re
import shlex
from dataclasses import dataclass
from typing import Any

from box_guest.protocol.failure import CommandError
from box_guest.protocol.text import decode

_MAX_SIZE = 1024 * 1024
_HOME = "/home/dev"
"""What the create commands install for their user has to be where the box's user will look."""
_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_TRAILING_COMMA = re.compile(rf"({_STRING})|,(?=\s*+[]}}])")
_VARIABLE = re.compile(r"\$\{(\w+)(?::([^:{}]*)(?::([^{}]*))?)?\}")
_CREATE_COMMANDS = ("onCreateCommand", "updateContentCommand", "postCreateCommand")
_KINDS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("image", "dockerFile", "context", "workspaceFolder", "remoteUser", "containerUser"), (str,)),
    **dict.fromkeys(("build", "containerEnv", "remoteEnv"), (dict,)),
    **dict.fromkeys(_CREATE_COMMANDS, (str, list, dict)),
}
_BUILD_KINDS: dict[str, tuple[type, ...]] = {"dockerfile": (str,), "context": (str,), "target": (str,), "args": (dict,)}


@dataclass
class Devcontainer:
    _path: str
    _project: str
    """The name of the project's folder."""

    def __post_init__(self) -> None:
        self._fields = _parse(self._path)
        self._build = self._fields.get("build", {})
        _check(self._path, self._fields, _KINDS)
        _check(self._path, self._build, _BUILD_KINDS)
        self._workspace = f"/workspaces/{self._project}"
        self._workspace = self._expanded(self._fields.get("workspaceFolder", self._workspace))
        self.image = self._expanded(self._fields.get("image", ""))
        if not (self.image or self._build.get("dockerfile") or self._fields.get("dockerFile")):
            compose = "dockerComposeFile" in self._fields
            hint = "run Compose in a box of the docker image" if compose else "add one"
            raise CommandError(f"{self._path} has neither image nor build.dockerfile", hint)

    @property
    def left_out(self) -> list[str]:
        keys = [key for key in self._fields if key not in (*_KINDS, "name", "$schema")]
        return keys + [f"build.{key}" for key in self._build if key not in _BUILD_KINDS]

    def build_words(self) -> tuple[str, str, list[str]]:
        """The Dockerfile, its context, and more options for buildah."""
        here, build = os.path.dirname(self._path), self._build
        dockerfile, context = build.get("dockerfile") or self._fields["dockerFile"], self._fields.get("context", ".")
        options = [f"--build-arg={key}={self._expanded(it)}" for key, it in build.get("args", {}).items()]
        options += [f"--target={build['target']}"] if build.get("target") else []
        return os.path.join(here, dockerfile), os.path.join(here, build.get("context", context)), options

    def last_stage(self, base: str) -> str:
        """A Dockerfile that adds the environment, and runs the create commands in a copy of the project."""
        lines = [f"FROM {base}"]
        for name, value in (*self._fields.get("containerEnv", {}).items(), *self._fields.get("remoteEnv", {}).items()):
            if value is not None:
                lines.append(f'ENV {name}="{self._expanded(value, in_env=True)}"')
        if commands := [argv for key in _CREATE_COMMANDS for argv in self._commands(self._fields.get(key))]:
            user = self._fields.get("remoteUser") or self._fields.get("containerUser") or "0"
            lines += ["USER 0", f"RUN mkdir -p {_HOME} && chmod 777 {_HOME}"]
            lines += [f"COPY --chown={user} {json.dumps(['.', self._workspace])}", f"WORKDIR {self._workspace}"]
            lines += [f"USER {user}", *(f"RUN {json.dumps(argv)}" for argv in commands)]
        if broken := next((it for it in lines if "\n" in it), None):
            raise CommandError(f"{self._path} has a line break that an image cannot hold: {broken[:40]}", "remove it")
        return "\n".join(lines) + "\n"

    def _commands(self, given: object) -> list[list[str]]:
        if isinstance(given, dict):
            return [argv for it in given.values() for argv in self._commands(it)]
        if isinstance(given, list):
            given = shlex.join(map(self._expanded, given))
        return [["/bin/sh", "-c", f"export HOME={_HOME}; {self._expanded(given)}"]] if given else []

    def _expanded(self, value: object, *, in_env: bool = False) -> str:
        """The owner's own machine is out of reach, so its variables have their defaults."""

        def replace(found: re.Match[str]) -> str:
            kind, name, default = found[1], found[2], found[3] or ""
            if kind == "containerEnv":
                return f"${{{name}:-{default}}}"
            if kind.endswith(("WorkspaceFolder", "WorkspaceFolderBasename")):
                return self._workspace if kind.endswith("Folder") else os.path.basename(self._workspace)
            return default if kind in ("localEnv", "env") else found[0]

        text = value if isinstance(value, str) else json.dumps(value)
        return _VARIABLE.sub(replace, re.sub(r'(["\\]|\$(?!\{))', r"\\\1", text) if in_env else text)


def _parse(path: str) -> dict[str, Any]:
    with open(path, "rb") as file:
        if len(data := file.read(_MAX_SIZE + 1)) > _MAX_SIZE:
            raise CommandError(f"{path} is over 1 MiB", "shorten it")
    try:
        # What is taken out leaves its line breaks, so that an error has the right line.
        text = _COMMENT.sub(lambda found: found[1] or re.sub(".", " ", found[0]), decode(data, "strict"))
        fields = json.loads(_TRAILING_COMMA.sub(lambda found: found[1] or " ", text))
    except (ValueError, RecursionError) as error:
        raise CommandError(f"{path} is not valid: {error}", "correct it") from None
    if not isinstance(fields, dict):
        raise CommandError(f"{path} is not an object", "start it with {")
    return {key: it for key, it in fields.items() if it is not None}


def _check(path: str, fields: dict[str, Any], kinds: dict[str, tuple[type, ...]]) -> None:
    for key, allowed in kinds.items():
        if key in fields and not isinstance(fields[key], allowed):
            raise CommandError(f"{path}: {key} must be {'an object' if allowed == (dict,) else 'text'}", "correct it")
