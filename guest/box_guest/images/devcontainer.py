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
"""The HOME of the create commands. What they install for their user has to be where the box's user will look."""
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
            uses_compose = "dockerComposeFile" in self._fields
            hint = "run Compose in a box of the docker image" if uses_compose else "add one"
            raise CommandError(f"{self._path} has neither image nor build.dockerfile", hint)

    @property
    def left_out(self) -> list[str]:
        """The keys in the file that hopd does not act on."""
        keys = [key for key in self._fields if key not in (*_KINDS, "name", "$schema")]
        return keys + [f"build.{key}" for key in self._build if key not in _BUILD_KINDS]

    def build_words(self) -> tuple[str, str, list[str]]:
        """Returns the arguments for `Buildah.build`: the Dockerfile, its context, and more options."""
        folder = os.path.dirname(self._path)
        build = self._build
        dockerfile = build.get("dockerfile") or self._fields["dockerFile"]
        context = build.get("context", self._fields.get("context", "."))
        options = [f"--build-arg={key}={self._expanded(value)}" for key, value in build.get("args", {}).items()]
        if build.get("target"):
            options.append(f"--target={build['target']}")
        return os.path.join(folder, dockerfile), os.path.join(folder, context), options

    def last_stage(self, base: str) -> str:
        """Returns a Dockerfile that adds the environment, and runs the create commands in a copy of the project."""
        lines = [f"FROM {base}"]
        for name, value in (*self._fields.get("containerEnv", {}).items(), *self._fields.get("remoteEnv", {}).items()):
            if value is not None:
                lines.append(f'ENV {name}="{self._expanded(value, in_env=True)}"')
        commands = [argv for key in _CREATE_COMMANDS for argv in self._commands(self._fields.get(key))]
        if commands:
            user = self._fields.get("remoteUser") or self._fields.get("containerUser") or "0"
            lines += ["USER 0", f"RUN mkdir -p {_HOME} && chmod 777 {_HOME}"]
            lines += [f"COPY --chown={user} {json.dumps(['.', self._workspace])}", f"WORKDIR {self._workspace}"]
            lines += [f"USER {user}", *(f"RUN {json.dumps(argv)}" for argv in commands)]
        for line in lines:
            if "\n" in line:
                raise CommandError(f"{self._path} has a line break that an image cannot hold: {line[:40]}", "remove it")
        return "\n".join(lines) + "\n"

    def _commands(self, command: object) -> list[list[str]]:
        """Returns the argv of each command in a field, which is a shell line, a list of words, or a dict of those."""
        if isinstance(command, dict):
            return [argv for named_command in command.values() for argv in self._commands(named_command)]
        if isinstance(command, list):
            command = shlex.join(map(self._expanded, command))
        if not command:
            return []
        return [["/bin/sh", "-c", f"export HOME={_HOME}; {self._expanded(command)}"]]

    def _expanded(self, value: object, *, in_env: bool = False) -> str:
        """Returns a value as text, with its `${...}` variables replaced. With `in_env`, it is escaped for an ENV line.

        The owner's own machine is out of reach, so that machine's variables take their defaults.
        """

        def replace(match: re.Match[str]) -> str:
            kind, name, default = match.groups()
            default = default or ""
            if kind == "containerEnv":
                return f"${{{name}:-{default}}}"
            if kind.endswith("WorkspaceFolder"):
                return self._workspace
            if kind.endswith("WorkspaceFolderBasename"):
                return os.path.basename(self._workspace)
            return default if kind in ("localEnv", "env") else match[0]

        text = value if isinstance(value, str) else json.dumps(value)
        if in_env:
            text = re.sub(r'(["\\]|\$(?!\{))', r"\\\1", text)
        return _VARIABLE.sub(replace, text)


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


def _check(path: str, fields: dict[str, Any], kinds: dict[str, tuple[type, ...]]) -> None:
    """Raises CommandError if a field has a type that `kinds` does not allow for its key."""
    for key, allowed in kinds.items():
        if key in fields and not isinstance(fields[key], allowed):
            expected = "an object" if allowed == (dict,) else "text"
            raise CommandError(f"{path}: {key} must be {expected}", "correct it")
