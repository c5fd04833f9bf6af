"""Decides what Claude Code loads of a repository's set-up.

Unless the repository is trusted, Claude Code is pointed at a copy of its `.claude` folder that holds only text: no
hooks, servers or plugins, and no setting that runs a command. It reads CLAUDE.md and rules from the repository itself.
"""

import json
import os
import re
from shlex import quote

from box_guest.agents.claude_code.instructions import read_outer_imports
from box_guest.protocol.text import decode

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

OWN_SETTINGS = ".cache/box-guest/own-settings.json"
"""The path, from the home folder, of a copy of the user's own settings, which `home set` brought."""
_SETTINGS_FILES = ("settings.json", "settings.local.json")
_TEXT_SETTINGS = {
    *("$schema", "model", "effortLevel", "alwaysThinkingEnabled", "agent", "outputStyle", "language", "theme"),
    *("attribution", "includeCoAuthoredBy", "includeGitInstructions", "respectGitignore", "claudeMdExcludes"),
    *("plansDirectory", "skillOverrides"),
}
# These variables would redirect the API, or have an ordinary command load the repository's code.
_UNSAFE_VARIABLE = re.compile(r"(ANTHROPIC|CLAUDE|OPENAI|LD|GIT)_.*|.*PROXY|PATH|(BASH_)?ENV|NODE_OPTIONS", re.I)
# These fields of a skill, command or subagent are only text. `allowed-tools` is not, as it would widen --tools.
_TEXT_FIELD = re.compile(
    r"(name|description|when_to_use|argument-hint|arguments|model|effort|tools|disallowed-?[tT]ools|skills|paths|color"
    r"|context|agent|memory|maxTurns|background|isolation|disable-model-invocation|user-invocable|license|version"
    r"|metadata|keep-coding-instructions):"
)
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?\n)?---", re.DOTALL)
_INLINE_COMMAND = re.compile(r"(?<!\S)!(?=`)|(?<=```)!")
_MAX_FILE = 1024 * 1024
_MAX_FILES = 2000


def prepare(folder: str, scratch: str, trust_repo: bool) -> tuple[list[str], list[str]]:
    """Writes the files that Claude Code is to load into `scratch`.

    Returns the options to add to its command line, and the names of what was left out of the repository's set-up.
    """
    cwd = os.getcwd()
    home = os.environ["HOME"]
    with open(f"{folder}/brief.md") as brief:
        _write(f"{scratch}/brief.md", brief.read() + read_outer_imports(cwd))
    options = [f"--append-system-prompt-file={scratch}/brief.md"]
    copy = _TextOnlyCopy(f"{scratch}/project/.claude")
    if not trust_repo:
        options.append(f"--project-config-root={scratch}/project")
        if cwd != home or _may_have_a_repository_set_up(home):
            copy.add_repository(cwd, home)
            if cwd == home:
                options.append("--setting-sources=project,local")
        if os.path.exists(".mcp.json"):
            copy.leave_out("the servers in .mcp.json")
    exports = "".join(f"export {name}={quote(value)}\n" for name, value in copy.env.items())
    _write(f"{scratch}/repository-env", exports)
    return options, list(copy.left_out)


def _may_have_a_repository_set_up(home: str) -> bool:
    """Returns whether the home's `.claude` may have come from a repository, and not from the user.

    In the home folder, a repository's set-up sits where the user's own would.
    """

    def active_settings(path: str) -> "dict[str, Any]":
        settings = _read_settings(f"{home}/{path}") or {}
        return {key: value for key, value in settings.items() if key not in (*_TEXT_SETTINGS, "permissions")}

    if os.path.exists(f"{home}/.git"):
        return True
    return active_settings(".claude/settings.json") not in ({}, active_settings(OWN_SETTINGS))


class _TextOnlyCopy:
    """Builds, in the folder `target`, a copy of a repository's `.claude` that has nothing which runs a command."""

    def __init__(self, target: str) -> None:
        self.left_out: dict[str, None] = {}
        """The names of what was not copied, for a notice to the user. The dict serves as an ordered set."""
        self.env: dict[str, str] = {}
        """The repository's variables. They reach the model's shell commands, but not Claude Code itself."""
        self._target = target
        self._file_count = 0
        os.makedirs(target)

    def leave_out(self, what: str) -> None:
        self.left_out[what] = None

    def add_repository(self, cwd: str, home: str) -> None:
        for name in _SETTINGS_FILES:
            self._add_settings(name)
        for place in _places(cwd, home, f"{self._target}/../nested-skills"):
            self._add_skills(f"{place}/.claude/skills")
            for kind in ("commands", "agents", "output-styles"):
                self._add_tree(f"{place}/.claude/{kind}", f"{self._target}/{kind}")
        if os.path.isdir(".claude/workflows"):
            self.leave_out("workflows")

    def _add_settings(self, name: str) -> None:
        settings = _read_settings(f".claude/{name}")
        if settings is None:
            self.leave_out(f".claude/{name} (it is not a JSON object of up to 1 MiB)")
            return
        kept = {key: value for key, value in settings.items() if key in _TEXT_SETTINGS}
        permissions = settings.pop("permissions", None)
        if isinstance(permissions, dict):
            # The repository's `allow` rules are dropped, since they would only widen the user's --tools.
            kept["permissions"] = {kind: rules for kind, rules in permissions.items() if kind in ("deny", "ask")}
        env = settings.pop("env", None)
        if isinstance(env, dict):
            self._add_variables(env)
        for key in settings:
            if key not in kept and settings[key]:
                self.leave_out(key)
        _write(f"{self._target}/{name}", json.dumps(kept))

    def _add_variables(self, env: "dict[str, Any]") -> None:
        for variable, value in env.items():
            if variable.isascii() and variable.isidentifier() and not _UNSAFE_VARIABLE.fullmatch(variable):
                self.env[variable] = value if isinstance(value, str) else json.dumps(value)
            else:
                self.leave_out(f"env.{variable}")

    def _add_skills(self, folder: str) -> None:
        """Copies each skill's SKILL.md, and links to the skill's other files."""
        for name in _names_in(folder):
            source = f"{folder}/{name}"
            target = f"{self._target}/skills/{name}"
            if os.path.exists(f"{source}/.claude-plugin"):
                self.leave_out("plugins")
            if os.path.isfile(f"{source}/SKILL.md") and self._add_prompt(f"{source}/SKILL.md", f"{target}/SKILL.md"):
                for other in set(_names_in(source)) - {"SKILL.md", ".claude-plugin"}:
                    os.symlink(f"{source}/{other}", f"{target}/{other}")

    def _add_tree(self, source: str, target: str, depth: int = 0) -> None:
        """Copies the Markdown files in a folder and its subfolders, four levels deep."""
        if depth >= 4:
            return
        for name in _names_in(source):
            if name.endswith(".md") and os.path.isfile(f"{source}/{name}"):
                self._add_prompt(f"{source}/{name}", f"{target}/{name}")
            elif self._has_room():
                self._add_tree(f"{source}/{name}", f"{target}/{name}", depth + 1)

    def _has_room(self) -> bool:
        """Counts one more file or folder, and returns whether the count is still within the limit."""
        self._file_count += 1
        if self._file_count > _MAX_FILES:
            self.leave_out(f"all but {_MAX_FILES} of its skills, commands and subagents")
        return self._file_count <= _MAX_FILES

    def _add_prompt(self, source: str, target: str) -> bool:
        """Copies a Markdown prompt, with only its text fields and with its inline commands disarmed.

        Returns whether it was copied. If two prompts have the same name, the first one stays.
        """
        if os.path.exists(target) or not self._has_room():
            return False
        text = _read(source)
        if text is None:
            self.leave_out(f"{os.path.relpath(source)} (it is unreadable or over 1 MiB)")
            return False
        text = "\n".join(text.splitlines())
        front_matter = _FRONT_MATTER.match(text)
        if front_matter:
            fields = self._text_fields(front_matter[1] or "")
            body = text[front_matter.end() :]
        else:
            fields = []
            body = f"\n{text}"
        body, command_count = _INLINE_COMMAND.subn("", body)
        if command_count:
            self.leave_out("the !`commands` in skills and commands")
        _write(target, "\n".join(["---", *fields, f"---{body}\n"]))
        return True

    def _text_fields(self, front_matter: str) -> list[str]:
        """Returns the lines of the front matter that belong to fields which are only text."""
        kept = []
        is_in_a_text_field = False
        for line in front_matter.splitlines():
            starts_a_field = line[:1] not in ("", " ", "\t", "-", "#")
            if starts_a_field:
                is_in_a_text_field = bool(_TEXT_FIELD.match(line))
                if re.match(r"\W?(hooks|mcpServers)\b", line):
                    self.leave_out("the hooks and servers of skills and subagents")
            if is_in_a_text_field:
                kept.append(line)
        return kept


def _places(cwd: str, home: str, listing: str) -> list[str]:
    """Returns the folders whose `.claude` counts: `cwd`, those above it in its repository, and those below it.

    `listing` is the path of a temporary file for git's output. Importing `subprocess` for a pipe would slow the start
    of every run.
    """
    above = [cwd]
    while not os.path.exists(f"{above[-1]}/.git"):
        if above[-1] in ("/", home):
            return [cwd]
        above.append(os.path.dirname(above[-1]))
    os.system(f"git -c core.fsmonitor=false ls-files -z -- '*/.claude/skills/*' > {quote(listing)} 2>/dev/null")
    with open(listing, errors="surrogateescape") as file:
        paths = file.read().split("\0")[:-1]
    below = dict.fromkeys(f"{cwd}/{path.partition('/.claude/')[0]}" for path in paths)
    return [*(place for place in above if place == cwd or place != home), *below]


def _names_in(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def _read(path: str) -> str | None:
    if not (os.path.isfile(path) and os.access(path, os.R_OK) and os.path.getsize(path) <= _MAX_FILE):
        return None
    with open(path, "rb") as file:
        return decode(file.read(_MAX_FILE))


def _read_settings(path: str) -> "dict[str, Any] | None":
    """Returns the settings in a file. They are empty if the file is missing, and None if it cannot be used."""
    text = _read(path) if os.path.exists(path) else ""
    if text is None:
        return None
    try:
        settings = json.loads(text.strip() or "{}")
    except (ValueError, RecursionError):
        return None
    return settings if isinstance(settings, dict) else None


def _write(path: str, text: str) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "w", errors="replace") as file:
        file.write(text)
