"""Checks and takes apart the repository URL that is given with `--repo`."""

import re

from hopd.core.errors import OptionError, UsageError

_URL = re.compile(
    r"((?P<scheme>https?|ssh|git|file)://(?P<login>[^/@\s]*@)?(?P<host>[^/:\s]*)(:\d+)?/|\w[\w.-]*@[\w.-]+:|/)"
    r"(\S*/)?(?P<name>[^/\s]+?)(/?\.git)?/?"
)
"""Matches a URL with a scheme, an address in the style of scp (USER@HOST:PATH), or an absolute path."""
_LONGEST_URL = 2000


def _parse(url: str) -> re.Match[str]:
    parts = _URL.fullmatch(url) if len(url) <= _LONGEST_URL and url.isprintable() else None
    if parts is None or not parts["name"].strip("."):
        hint = (
            "write it in full, as in https://forge.example/me/app; a repository on your own machine is pushed to a box"
        )
        raise OptionError("--repo", "is not a repository's URL", hint)
    return parts


def folder_for(url: str) -> str:
    """Returns the name of the folder that git would clone the repository into."""
    return _parse(url)["name"].lstrip(".-") or "repository"


def check_ref(ref: str | None, *, has_a_repository: bool) -> None:
    if ref is None:
        return
    if not has_a_repository or not re.fullmatch(r"[^\s\0-][^\s\0]{0,255}", ref):
        raise UsageError("--ref names a branch, tag or commit of --repo", "give both, or leave it out")


def host_of(url: str) -> str:
    """Returns the host of an HTTPS URL, or "" for any other URL, because secrets are added only to HTTPS requests."""
    parts = _parse(url)
    return parts["host"].lower() if parts["scheme"] == "https" else ""


def without_login(url: str) -> str:
    """Removes the user name and password from an HTTP or HTTPS URL. Any other URL is returned unchanged."""
    parts = _parse(url)
    if parts["login"] and parts["scheme"].startswith("http"):
        return url.replace(parts["login"], "", 1)
    return url
