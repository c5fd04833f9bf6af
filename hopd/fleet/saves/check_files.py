"""Picks, from the files that a branch changes, those that bear on what its check proves."""

import posixpath
import re

_TESTS = re.compile(
    r"(^|/)(tests?|specs?|__tests__|__snapshots__|testdata|e2e)/"
    r"|(^|/)(test[_-][^/]*|tests?\.\w+|[^/]*([_.-](test|spec)s?|Tests?)\.\w+)$"
)
_SETTINGS_OF_TESTS = re.compile(
    r"conftest\.py|\.?pytest\.(ini|toml)|(jest|vitest|playwright|karma|cypress)\.conf(ig)?\.\w+|\.mocharc\..*|\.rspec"
    r"|phpunit\.xml(\.dist)?"
)
_DEFINED_BY = {
    r"g?make": r"GNUmakefile|[Mm]akefile|.*\.mk",
    r"npm|npx|pnpm|yarn|bun": r"package\.json",
    r"pytest|python[\d.]*|uv|poetry|hatch|tox|ruff|mypy": r"pyproject\.toml|setup\.cfg|tox\.ini",
    r"ruff|mypy": r"\.?(ruff\.toml|mypy\.ini)",
    r"nox": r"noxfile\.py",
    r"cargo": r"Cargo\.toml",
    r"just": r"[Jj]ustfile",
    r"task": r"Taskfile\.ya?ml",
    r"rake": r"Rakefile",
    r"mvnw?": r"pom\.xml",
    r"gradlew?": r"build\.gradle(\.kts)?",
    r"tsc": r"tsconfig.*\.json",
    r"cmake|ctest": r"CMakeLists\.txt",
    r"pre-commit": r"\.pre-commit-config\.yaml",
}
"""For each program, the files that say what it does."""


def files_behind_the_check(check: str, paths: list[str]) -> list[str]:
    """Returns those of `paths` that bear on the check.

    These are the tests and their settings, the files that configure the check's programs, and the scripts that it runs.
    """
    commands = [_without_assignments(command.split()) for command in re.split(r"[;&|()\n]+", check)]
    words = {posixpath.basename(word) for command in commands for word in command}
    defining_patterns = [
        pattern for program, pattern in _DEFINED_BY.items() if any(re.fullmatch(program, word) for word in words)
    ]
    scripts = {posixpath.basename(word) for command in commands for word in _scripts_in(command)}

    def bears_on_the_check(path: str) -> bool:
        name = posixpath.basename(path)
        is_defining = name in scripts or any(re.fullmatch(pattern, name) for pattern in defining_patterns)
        return bool(is_defining or _TESTS.search(path) or _SETTINGS_OF_TESTS.fullmatch(name))

    return [path for path in paths if bears_on_the_check(path)]


def _without_assignments(words: list[str]) -> list[str]:
    return [word.strip("'\"") for word in words if not re.match(r"\w+=", word)]


def _scripts_in(command: list[str]) -> list[str]:
    """Returns the words of a command that may name a script: its program, and an interpreter's arguments too."""
    is_interpreted = command and re.fullmatch(r"(ba|z)?sh|python[\d.]*|node|ruby|perl|uv|\.|source", command[0])
    return command if is_interpreted else command[:1]
