"""Takes out of a user's git settings those that work on their laptop, but would break git in this box.

The files themselves are changed, because git has no way to override some settings, such as the rewriting of a URL.
"""

import glob
import os
import re
import shlex
import subprocess
import tempfile
from dataclasses import dataclass
from functools import cached_property

from box_guest.saving.git import Git

Setting = tuple[str, str]
"""A key and its value. As git lists a key, all of it but its subsection is in lower case."""

_FILES = (".config/git/config", ".gitconfig")
_INCLUDE = re.compile(r"(include|includeif\..*)\.path")
_NEEDS_TO_SIGN = re.compile(
    r"(commit|tag|push)\.gpgsign|tag\.forcesignannotated|merge\.verifysignatures|log\.showsignature"
)
# Other filters stay, even if they fail. Without one, git would commit what that filter is there to remove or encrypt.
_NAMES_A_PROGRAM = re.compile(
    r"core\.(editor|pager|askpass|sshcommand)|sequence\.editor|pager\..*|interactive\.difffilter"
    r"|diff\.(external|.*\.(command|textconv))|filter\.lfs\.(clean|smudge|process)"
)
_CREDENTIAL_HELPER = re.compile(r"credential\.(.*\.)?helper")
_MERGE_DRIVER = re.compile(r"(merge\..*)\.(name|driver|recursive)")
_NAMES_A_PATH = re.compile(
    r"core\.hookspath|commit\.template|init\.templatedir|blame\.ignorerevsfile|http\.(.*\.)?ssl(cainfo|capath|cert|key)"
)
_REWRITE = re.compile(r"url\.(.*)\.(push)?insteadof")
_SSH_ADDRESS = re.compile(r"(git\+)?ssh://.*|[^/:]+:(?!//).*")
_PROXY = re.compile(r"http\.(.*\.)?proxy")
_ON_THE_LAPTOP = re.compile(r"(\w+://)?([^/]*@)?(localhost|127\.[\d.]+|\[::1\])(:\d+)?/?")
_FOR_ANOTHER_SYSTEM = re.compile(r"core\.(fsmonitor|ignorecase|symlinks|eol)|http\.sslbackend")
_BOOLEANS = ("true", "yes", "on", "1", "false", "no", "off", "0", "")
_SIGNING_TIMEOUT = 10


def adapt_to_the_box(home: str) -> None:
    """Takes the settings out, and lists their keys in a comment at the end of each file. Safe to repeat."""
    # Git is kept from reading the files by itself, so that one which it cannot parse does not stop it.
    git = Git("/", env={"GIT_CONFIG_GLOBAL": os.devnull})
    files = _read_with_includes(git, home)
    judge = _Judge(home, files)
    unusable = {path: list(filter(judge.cannot_work, settings)) for path, settings in files.items()}
    for path, settings in unusable.items():
        for key, value in dict.fromkeys(settings):
            # Only a key that has other values is picked by its value, since a key may be written with none.
            values = {other_value for other_key, other_value in files[path] if other_key == key}
            selection = ("--fixed-value", "--", key, value) if value and len(values) > 1 else ("--", key)
            git.raw("config", "--file", path, "--unset-all", *selection, allowed=(0, 5))
        if settings:
            keys = ", ".join(dict.fromkeys(key for key, _ in settings))
            with open(path, "a", errors="surrogateescape") as file:
                file.write(f"\n# hopd took out what cannot work in this box: {keys}\n")


def _read_with_includes(git: Git, home: str) -> dict[str, list[Setting]]:
    """Returns the settings of the user's files, and of the files in the home that those include on any condition."""
    files: dict[str, list[Setting]] = {}
    waiting = [os.path.join(home, name) for name in _FILES]
    while waiting:
        path = waiting.pop()
        real_path = os.path.realpath(path)
        if real_path in files or not real_path.startswith(f"{os.path.realpath(home)}/") or not os.path.isfile(path):
            continue
        files[real_path] = []
        for listed in git.fields("config", "--file", path, "--list", "-z", allowed=(0, 128)):
            key, _, value = listed.partition("\n")
            files[real_path].append((key, value))
            if _INCLUDE.fullmatch(key):
                waiting.append(os.path.join(os.path.dirname(path), os.path.expanduser(value)))
    return files


@dataclass
class _Judge:
    """Decides which settings cannot work, from what this box has."""

    _home: str
    _files: dict[str, list[Setting]]

    def cannot_work(self, setting: Setting) -> bool:
        key, value = setting
        if _NEEDS_TO_SIGN.fullmatch(key):
            return not self._can_sign
        if _NAMES_A_PROGRAM.fullmatch(key):
            return value.lower() not in _BOOLEANS and _lacks_the_program_of(value)
        if _CREDENTIAL_HELPER.fullmatch(key):
            return _lacks_the_helper(value)
        if driver := _MERGE_DRIVER.fullmatch(key):  # Git refuses a driver that has a name and no command.
            return any(map(_lacks_the_program_of, self._values_of(f"{driver[1]}.driver")))
        if _NAMES_A_PATH.fullmatch(key):
            # A relative path is looked for in each repository.
            is_absolute = re.match(r"[/~]|[A-Za-z]:[/\\]", value) is not None
            return is_absolute and not os.path.exists(os.path.expanduser(value))
        if rewrite := _REWRITE.fullmatch(key):
            leads_to_ssh = value.startswith(("http:", "https:")) and _SSH_ADDRESS.fullmatch(rewrite[1]) is not None
            return leads_to_ssh and not self._has_an_ssh_key
        if _PROXY.fullmatch(key):
            return _ON_THE_LAPTOP.fullmatch(value) is not None
        if key == "core.autocrlf":  # Scripts that are checked out with the line ends of Windows do not run.
            return value != "input"
        return _FOR_ANOTHER_SYSTEM.fullmatch(key) is not None

    def _values_of(self, wanted: str) -> list[str]:
        return [value for settings in self._files.values() for key, value in settings if key == wanted]

    @cached_property
    def _can_sign(self) -> bool:
        """Whether git can sign a commit unattended, whichever of the files has the last word on the key."""
        with tempfile.TemporaryDirectory() as repository:
            if not _succeeds("git", "init", "--quiet", "--bare", repository):
                return False
            (empty_tree,) = Git(repository, "--git-dir=.").lines("mktree")
            signing = (f"--git-dir={repository}", "commit-tree", "-S", "-m", "A trial", empty_tree)
            return all(_succeeds("git", "-c", f"include.path={path}", *signing) for path in self._files)

    @cached_property
    def _has_an_ssh_key(self) -> bool:
        for path in filter(os.path.isfile, glob.glob(f"{glob.escape(self._home)}/.ssh/**", recursive=True)):
            with open(path, "rb") as file:
                if b"PRIVATE KEY-----" in file.readline(100):
                    return True
        return False


def _lacks_the_helper(helper: str) -> bool:
    """Returns whether a credential helper is missing. It is a shell command after a !, a path, or a short name."""
    if not helper:  # This empties the list of helpers.
        return False
    if helper.startswith(("!", "/")):
        return _lacks_the_program_of(helper.removeprefix("!"))
    is_built_in = helper.split(" ")[0] in ("store", "cache")
    return not is_built_in and _lacks_the_program_of(f"git-credential-{helper}")


def _lacks_the_program_of(command: str) -> bool:
    """Returns whether a shell command begins with the name of a program that this box does not have."""
    if re.match(r"\s*(\w+\s*)?[(=]|\s*[\"']?\$", command):  # It begins with a function, a subshell or a variable.
        return False
    try:
        words = shlex.split(command)
    except ValueError:
        return False
    return bool(words) and not _succeeds("sh", "-c", 'command -v -- "$1"', "sh", os.path.expanduser(words[0]))


def _succeeds(*argv: str) -> bool:
    """Runs a program with no terminal to ask for a passphrase on, and returns whether it exits 0 in time."""
    nowhere = subprocess.DEVNULL
    try:
        done = subprocess.run(
            argv, stdin=nowhere, stdout=nowhere, stderr=nowhere, start_new_session=True, timeout=_SIGNING_TIMEOUT
        )
    except (OSError, subprocess.TimeoutExpired):
        return False
    return done.returncode == 0
