"""What is no work of a run, because it is a cache or was installed, and a walk that leaves all of that out."""

import glob
import os
import re
from collections.abc import Callable, Iterator

CACHES = {"__pycache__", "node_modules", ".venv", ".tox", ".pytest_cache", ".mypy_cache", ".ruff_cache"}
TOOLS_AT_HOME = {".cache", ".claude", ".claude.json", ".codex", ".npm", ".bash_history", ".sudo_as_admin_successful"}
"""What the agents and the shell write in the home by themselves."""
INSTALLED_AT_HOME = {
    *(".local/bin", ".local/include", ".local/lib", ".local/pipx", ".local/share", ".local/state", ".pyenv", ".conda"),
    *(".nvm", ".volta", ".bun", ".deno", ".yarn", ".pnpm-store", ".npm-global", ".node-gyp", ".config/configstore"),
    *(".cargo", ".rustup", "go/bin", "go/pkg", ".config/go", ".gem", ".bundle", ".rbenv", ".rvm", ".composer"),
    *(".m2", ".gradle", ".ivy2", ".sbt", ".sdkman", ".java", ".android", ".dotnet", ".nuget", ".pub-cache"),
    *(".cabal", ".ghcup", ".stack", ".opam", ".julia", ".hex", ".mix", ".asdf", ".ccache", ".terraform.d"),
    *(".docker", ".pki", ".mozilla", ".config/chromium", ".vscode-server", ".ssh/known_hosts", ".claude.json.backup"),
    *(".lesshst", ".viminfo", ".wget-hsts", ".python_history", ".node_repl_history"),
}
"""Where package managers and other tools keep what they download, and their own records."""
_CACHE_TAG = b"Signature: 8a477f597d28d172789f06886806bc55"
_OF_A_VIRTUALENV = ("pyvenv.cfg", "CACHEDIR.TAG", ".lock", "lib64", "lib/py*[0-9t]", "include/py*", "include/site")
_SCRIPT_OF_A_VIRTUALENV = re.compile(
    r"(python|pypy|\U0001d70bthon)[\d.]*[tw]?|(de)?[aA]ctivate(_this)?(\.\w+)?|pydoc\.bat"
)


def walk(top: str, skipped: set[str], on_error: Callable[[OSError], None]) -> Iterator[tuple[str, bool, list[str]]]:
    """Yields each folder, whether it has a `.git`, and the names in it of all but folders. Links are not followed.

    `skipped` holds whole paths. Caches, what a virtual environment has installed, and each `.git` are left out too.
    """
    skipped = set(skipped)
    for parent, folders, files in os.walk(top, onerror=on_error):
        has_git = ".git" in folders or ".git" in files
        if "pyvenv.cfg" in files and "bin" in folders:
            skipped |= _installed_in_virtualenv(parent)
        elif not has_git and ("conda-meta" in folders or ("CACHEDIR.TAG" in files and _is_tagged_as_a_cache(parent))):
            folders.clear()
            continue
        links = [name for name in folders if os.path.islink(f"{parent}/{name}")]
        folders[:] = _kept(parent, folders, skipped)
        yield parent, has_git, _kept(parent, [*files, *links], skipped)


def _kept(folder: str, names: list[str], skipped: set[str]) -> list[str]:
    return [name for name in names if name != ".git" and name not in CACHES and f"{folder}/{name}" not in skipped]


def _is_tagged_as_a_cache(folder: str) -> bool:
    return _start_of(f"{folder}/CACHEDIR.TAG").startswith(_CACHE_TAG)


def _start_of(path: str) -> bytes:
    """A file that cannot be read marks nothing as disposable."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return b""
    with open(path, "rb") as file:
        return file.read(1 << 24)


def _installed_in_virtualenv(folder: str) -> set[str]:
    """The whole paths of what it was made with, and of what its packages have added. Any other file there is work."""
    place = glob.escape(folder)
    found = {path for pattern in _OF_A_VIRTUALENV for path in glob.glob(f"{place}/{pattern}")}
    found |= {path for path in glob.glob(f"{place}/bin/*") if _SCRIPT_OF_A_VIRTUALENV.fullmatch(os.path.basename(path))}
    if _start_of(f"{folder}/.gitignore").split()[-1:] == [b"*"]:
        found.add(f"{folder}/.gitignore")
    # A package lists its files in RECORD. Those that are outside site-packages, such as its scripts, start with "../".
    for record in glob.glob(f"{place}/lib/*/site-packages/*.dist-info/RECORD"):
        site_packages = os.path.dirname(os.path.dirname(record))
        for path in re.findall(rb'(?m)^"?(\.\./.*?)"?,[^,]*,[^,]*$', _start_of(record)):
            found.add(os.path.normpath(f"{site_packages}/{os.fsdecode(path)}"))
    return found
