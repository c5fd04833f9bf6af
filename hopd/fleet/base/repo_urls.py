"""The URL of `--repo`."""

import re

from hopd.core.errors import OptionError, UsageError

_URL = re.compile(
    r"((?P<scheme>https?|ssh|git|file)://(?P<login>[^/@\s]*@)?(?P<host>[^/:\s]*)(:\d+)?/|\w[\w.-]*@[\w.-]+:|/)"
    r"(\S*/)?(?P<name>[^/\s]+?)(/?\.git)?/?"
)
_LONGEST = 2000


def _parse(url: str) -> re.Match[str]:
    found = _URL.fullmatch(url) if len(url) <= _LONGEST and url.isprintable() else None
    if found is None or not found["name"].strip("."):
        hint = (
            "write it in full, as in https://forge.example/me/app; a repository on your own machine is pushed to a box"
        )
        raise OptionError("--repo", "is not a repository's URL", hint)
    return found


def folder_for(url: str) -> str:
    """The one that git would clone it into."""
    return _parse(url)["name"].lstrip(".-") or "repository"


def check_ref(ref: str | None, repo: str | None) -> None:
    if ref is not None and not (repo and re.fullmatch(r"[^\s\0-][^\s\0]{0,255}", ref)):
        raise UsageError("--ref names a branch, tag or commit of --repo", "give both, or leave it out")


def host_of(url: str) -> str:
    """Empty unless it is reached over HTTPS, which is the only way that a secret is added."""
    return found["host"].lower() if (found := _parse(url))["scheme"] == "https" else ""


def without_login(url: str) -> str:
    found = _parse(url)
    return url.replace(found["login"], "", 1) if found["login"] and found["scheme"].startswith("http") else url
