"""The host's apt settings, which a build uses for its downloads. finish.sh keeps them out of the image."""

import shutil
import subprocess

_INHERITED_OPTIONS = ("Acquire::http", "Acquire::Check-", "Acquire::Retries", "Acquire::ForceIP")


def options() -> str:
    """Returns the host's proxies, CAs and logins, as the text of an apt.conf."""
    lines = [line for line in _output("apt-config", "dump").splitlines() if line.startswith(_INHERITED_OPTIONS)]
    lines += ['Dir::Etc::netrc "/etc/apt/auth.conf";', 'Dir::Etc::netrcparts "/etc/apt/auth.conf.d";']
    return "\n".join(lines) + "\n"


def sources(suite: str, mirror: str | None) -> list[str]:
    """Returns apt's source lines for the operator's mirror, or else for the host's.

    An empty list means Debian's default mirror.
    """
    if mirror:
        return [f"deb {mirror} {suite} main"]
    main = _mirror_labelled("Debian")
    security = _mirror_labelled("Debian-Security")
    if not main:
        return []
    lines = [f"deb {main} {suite} main"]
    if security:
        lines.append(f"deb {security} {suite}-security main")
    return lines


def _mirror_labelled(label: str) -> str | None:
    """Returns the first HTTP or HTTPS mirror that the host uses for the Debian archive with this label."""
    uris = _output("apt-get", "indextargets", "--format", "$(REPO_URI)", "Origin: Debian", f"Label: {label}").split()
    return next((uri for uri in uris if uri.startswith(("http:", "https:"))), None)


def _output(*argv: str) -> str:
    """Returns what the command prints, or "" if its program is not installed."""
    if not shutil.which(argv[0]):
        return ""
    return subprocess.run(argv, capture_output=True, text=True).stdout
