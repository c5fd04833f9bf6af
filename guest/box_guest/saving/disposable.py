"""Lists the files that are not a run's work, because they are caches or were installed, and walks past them."""

import glob
import os
import re
from collections.abc import Callable, Iterator
from functools import cache

from box_guest.agents.manifests import AGENTS

CACHES = {"__pycache__", "node_modules", ".venv", ".tox", ".pytest_cache", ".mypy_cache", ".ruff_cache"}
TOOLS_AT_HOME = {
    *(".cache", ".npm", ".bash_history", ".sudo_as_admin_successful"),
    *(path for agent in AGENTS.values() for path in agent.dot_folders),
}
"""What the agents and the shell write in the home by themselves."""
_TOOLS_WITH_SHARED_DATA = (
    *("uv", "pipx", "pdm", "hatch", "pypoetry", "virtualenv", "virtualenvs", "jupyter", "mamba", "pnpm", "fnm", "gem"),
    *("mise", "direnv", "NuGet", "coursier", "containers", "docker", "helm", "claude", "nano", "nvim", "keyrings"),
    *("pki", "man", "doc", "bash-completion", "applications", "icons", "mime", "fonts"),
)
INSTALLED_AT_HOME = {
    *(".local/include", ".local/lib", ".local/pipx", ".local/state", ".pyenv", ".conda"),
    *(f".local/share/{name}" for name in _TOOLS_WITH_SHARED_DATA),
    *(".nvm", ".volta", ".bun", ".deno", ".yarn", ".pnpm-store", ".npm-global", ".node-gyp", ".config/configstore"),
    *(".cargo", ".rustup", "go/bin", "go/pkg", ".config/go", ".gem", ".bundle", ".rbenv", ".rvm", ".composer"),
    *(".m2", ".gradle", ".ivy2", ".sbt", ".sdkman", ".java", ".android", ".dotnet", ".nuget", ".pub-cache"),
    *(".cabal", ".ghcup", ".stack", ".opam", ".julia", ".hex", ".mix", ".asdf", ".ccache", ".terraform.d"),
    *(".docker", ".pki", ".mozilla", ".config/chromium", ".vscode-server", ".ssh/known_hosts", ".claude.json.backup"),
    *(".lesshst", ".viminfo", ".wget-hsts", ".python_history", ".node_repl_history"),
}
"""Where package managers and other tools keep what they download, and their own records."""
_ELF = b"\x7fELF"
_CACHE_TAG = b"Signature: 8a477f597d28d172789f06886806bc55"
_VIRTUALENV_GLOBS = ("pyvenv.cfg", "CACHEDIR.TAG", ".lock", "lib64", "lib/py*[0-9t]", "include/py*", "include/site")
_VIRTUALENV_SCRIPT = re.compile(r"(python|pypy|\U0001d70bthon)[\d.]*[tw]?|(de)?[aA]ctivate(_this)?(\.\w+)?|pydoc\.bat")


def walk(top: str, skipped: set[str], on_error: Callable[[OSError], None]) -> Iterator[tuple[str, bool, list[str]]]:
    """Yields each folder's path, whether it has a `.git`, and the names in it that are not folders.

    Links are not followed. The absolute paths in `skipped` are left out, and so are caches, what a virtual environment
    has installed, and each `.git`.
    """
    skipped = set(skipped)
    for parent, folders, files in os.walk(top, onerror=on_error):
        has_git = ".git" in folders or ".git" in files
        if "pyvenv.cfg" in files and "bin" in folders:
            skipped |= _installed_in_virtualenv(parent)
        elif not has_git and _is_marked_as_disposable(parent, folders, files):
            folders.clear()
            continue
        links = [name for name in folders if os.path.islink(f"{parent}/{name}")]
        folders[:] = _kept(parent, folders, skipped)
        yield parent, has_git, _kept(parent, [*files, *links], skipped)


def _kept(folder: str, names: list[str], skipped: set[str]) -> list[str]:
    return [name for name in names if name != ".git" and name not in CACHES and f"{folder}/{name}" not in skipped]


def _is_marked_as_disposable(folder: str, subfolders: list[str], files: list[str]) -> bool:
    """Returns whether the folder is a conda environment, or is tagged as a cache."""
    if "conda-meta" in subfolders:
        return True
    return "CACHEDIR.TAG" in files and _start_of(f"{folder}/CACHEDIR.TAG").startswith(_CACHE_TAG)


def _start_of(path: str, size: int = 1 << 24) -> bytes:
    """Returns a file's first bytes. A file that cannot be read counts as empty, and so marks nothing as disposable."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return b""
    with open(path, "rb") as file:
        return file.read(size)


def _installed_in_virtualenv(folder: str) -> set[str]:
    """Returns the absolute paths of what a virtual environment was made with, and of what its packages have added.

    Any other file there is work.
    """
    escaped = glob.escape(folder)
    installed = {path for pattern in _VIRTUALENV_GLOBS for path in glob.glob(f"{escaped}/{pattern}")}
    installed |= {
        path for path in glob.glob(f"{escaped}/bin/*") if _VIRTUALENV_SCRIPT.fullmatch(os.path.basename(path))
    }
    if _start_of(f"{folder}/.gitignore").split()[-1:] == [b"*"]:
        installed.add(f"{folder}/.gitignore")
    return installed | _outside_site_packages(folder)


@cache
def _outside_site_packages(prefix: str) -> set[str]:
    """Returns the files, such as scripts, that the Python packages under a prefix have outside their site-packages."""
    installed = set()
    # A package lists its files in RECORD, where those start with "../".
    for record in glob.glob(f"{glob.escape(prefix)}/lib/*/site-packages/*.dist-info/RECORD"):
        site_packages = os.path.dirname(os.path.dirname(record))
        for path in re.findall(rb'(?m)^"?(\.\./.*?)"?,[^,]*,[^,]*$', _start_of(record)):
            installed.add(os.path.normpath(f"{site_packages}/{os.fsdecode(path)}"))
    return installed


def is_an_installed_program(path: str, home: str) -> bool:
    """Returns whether the file is in ~/.local/bin, and is a link, a binary or a script that pip made.

    Any other file there is taken for a script that the run wrote.
    """
    if os.path.dirname(path) != f"{home}/.local/bin":
        return False
    if os.path.islink(path) or _start_of(path, len(_ELF)) == _ELF:
        return True
    return path in _outside_site_packages(f"{home}/.local")
