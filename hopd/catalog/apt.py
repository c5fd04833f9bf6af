"""The host's apt settings, which a build uses for its downloads. finish.sh keeps them out of the image."""

import shutil
import subprocess

_INHERITED_OPTIONS = ("Acquire::http", "Acquire::Check-", "Acquire::Retries", "Acquire::ForceIP")


def options() -> str:
    """Proxies, CAs and logins, as the text of an apt.conf."""
    lines = [line for line in _output("apt-config", "dump").splitlines() if line.startswith(_INHERITED_OPTIONS)]
    lines += ['Dir::Etc::netrc "/etc/apt/auth.conf";', 'Dir::Etc::netrcparts "/etc/apt/auth.conf.d";']
    return "\n".join(lines) + "\n"


def sources(suite: str, mirror: str | None) -> list[str]:
    """Source lines for the operator's mirror or else the host's. An empty list means Debian's default mirror."""
    if mirror:
        return [f"deb {mirror} {suite} main"]
    main, security = _mirror_labelled("Debian"), _mirror_labelled("Debian-Security")
    if not main:
        return []
    return [f"deb {main} {suite} main", *([f"deb {security} {suite}-security main"] if security else [])]


def _mirror_labelled(label: str) -> str | None:
    found = _output("apt-get", "indextargets", "--format", "$(REPO_URI)", "Origin: Debian", f"Label: {label}")
    return next((uri for uri in found.split() if uri.startswith(("http:", "https:"))), None)


def _output(*argv: str) -> str:
    return subprocess.run(argv, capture_output=True, text=True).stdout if shutil.which(argv[0]) else ""
