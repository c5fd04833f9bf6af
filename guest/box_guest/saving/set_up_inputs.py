"""Tells which files of a commit a set-up depends on. A commit that changes none of them needs no new set-up."""

import os
import re
from collections.abc import Iterable
from hashlib import sha256

from box_guest.saving.baseline import root_of
from box_guest.saving.git import GITLINK, Git

_MANIFEST = re.compile(
    r"""(^|/)(
      .*[.-]lock(b|file|\.json|\.ya?ml|\.toml|\.hcl)? | pylock\..*toml | npm-shrinkwrap\.json | Package\.resolved
    | package\.json | pnpm-workspace\.yaml | deno\.jsonc? | bunfig\.toml | \.(npm|yarn|nvm)rc(\.yml)? | patches/.*
    | pyproject\.toml | setup\.(py|cfg) | Pipfile | uv\.toml | pixi\.toml | environment.*\.ya?ml
    | [^/]*(requirements|constraints)[^/]*\.(txt|in) | requirements/.*
    | Cargo\.toml | rust-toolchain(\.toml)? | go\.(mod|sum|work|work\.sum) | Gemfile | .*\.gemspec | composer\.json
    | pom\.xml | .*\.gradle(\.kts)? | gradle(-wrapper)?\.properties | .*\.versions\.toml | .*\.sbt | deps\.edn
    | .*\.[cf]sproj | Directory\.\w+\.props | packages\.config | global\.json | mix\.exs | rebar\.config
    | Package\.swift | Podfile | pubspec\.yaml | .*\.cabal | cabal\.project.* | stack\.yaml | .*\.opam | cpanfile
    | conanfile\.(txt|py) | vcpkg\.json | MODULE\.bazel | WORKSPACE | build\.zig\.zon | (Project|Manifest)\.toml
    | .*\.nix | \.tool-versions | \.?mise\.toml | \.\w+-version | Brewfile | Aptfile | \.pre-commit-config\.yaml
    | \.gitmodules
    )$""",
    re.VERBOSE,
)
_FILE_OF_A_RUNNER = {
    "make": ("Makefile", "makefile", "GNUmakefile"),
    "just": ("justfile", "Justfile", ".justfile"),
    "task": ("Taskfile.yml", "Taskfile.yaml"),
    "rake": ("Rakefile",),
    "tox": ("tox.ini",),
    "nox": ("noxfile.py",),
}
_INSTALLS_A_COPY = re.compile(
    r"""\b(pip[\dx.]*|uv\ tool)\ install(\ [^\s;&|]+){0,20}?(?<!\ -e)(?<!\ --editable)
      \ ["']?\.(/[\w./-]*)?(?<!\.txt)(?![\w./-])
    | \bsetup\.py\ install | \bcargo\ install\b[^\n;&|]{0,200}--path | \bgo\ install\ \.""",
    re.VERBOSE,
)
"""Matches a command that installs a copy of the repository's own source, which any later commit would outdate."""
_WORD = re.compile(r"[\w.@+-]+")
_LONGEST_SCRIPT = 256 * 1024

Tree = dict[str, tuple[str, str]]
"""The mode and the object of each path in a commit."""


def inputs_at(folder: str, script: str, commit: str = "HEAD") -> str | None:
    """Returns a hash of what a set-up in that folder depends on, or None if the folder is in no repository."""
    git = repository_at(folder)
    return _inputs_of(git, tree_of(git, commit), script) if git else None


def head_at(folder: str) -> str | None:
    git = repository_at(folder)
    return git.value("rev-parse", "--quiet", "--verify", "HEAD") if git else None


def may_drop_a_dependency(folder: str, script: str, since: str | None) -> bool:
    """Returns whether a manifest, or a file that the set-up names, has lost a line since that commit."""
    git = repository_at(folder)
    if git is None or since is None:
        return False
    named = _named_in(script, tree_of(git, since))
    for entry in git.fields("diff-tree", "-r", "-z", "--numstat", "--no-renames", since, "HEAD", allowed=(0, 128)):
        _, lines_lost, path = entry.split("\t", 2)
        if lines_lost != "0" and (path in named or _MANIFEST.search(path)):
            return True
    return False


def repository_at(folder: str) -> Git | None:
    root = root_of(folder)
    return Git(root) if os.path.lexists(f"{root}/.git") else None


def tree_of(git: Git, commit: str = "HEAD") -> Tree:
    """Returns the commit's tree, which is empty if there is no commit yet."""
    tree = {}
    for entry in git.fields("ls-tree", "-r", "-z", commit, allowed=(0, 128)):
        description, _, path = entry.partition("\t")
        mode, _, oid = description.split()
        tree[path] = (mode, oid)
    return tree


def _inputs_of(git: Git, tree: Tree, script: str) -> str:
    """Returns a hash of the lock files, the manifests, the submodules, and the files that the set-up names.

    If one that it names is a shell script, the files that this names count too. Every file counts for a set-up that
    installs a copy of the source.
    """
    scripts = [script]
    paths = {path for path, (mode, _) in tree.items() if mode == GITLINK or _MANIFEST.search(path)}
    named = _named_in(script, tree)
    for path in sorted(named):
        if path.endswith((".sh", ".bash")) or tree[path][0] == "100755":
            content = git.raw("cat-file", "blob", tree[path][1])[:_LONGEST_SCRIPT]
            scripts.append(content.decode(errors="replace"))
            paths |= _named_in(scripts[-1], tree)
    if any(_INSTALLS_A_COPY.search(text) for text in scripts):
        return _hash_of(tree, tree)
    return _hash_of(paths | named, tree)


def _named_in(script: str, tree: Tree) -> set[str]:
    """Returns the paths whose file name is a word of the script. The script may have changed to any folder first."""
    words = set(_WORD.findall(script))
    for runner, files in _FILE_OF_A_RUNNER.items():
        if runner in words:
            words.update(files)
    return {path for path, (mode, _) in tree.items() if mode != GITLINK and os.path.basename(path) in words}


def image_inputs_of(tree: Tree) -> str:
    """Returns a hash of the files that a dev container is built from."""
    names = ("Dockerfile", "Containerfile", ".devcontainer.json", ".dockerignore", "compose.", "docker-compose.")
    return _hash_of((path for path in tree if path.startswith((".devcontainer/", *names))), tree)


def _hash_of(paths: Iterable[str], tree: Tree) -> str:
    return sha256(repr([(path, tree[path]) for path in sorted(paths)]).encode()).hexdigest()
