"""Fetches one pinned npm package, under the host's own .npmrc. None of its scripts run."""

import json
import os
import ssl
import subprocess
from pathlib import Path

from hopd.catalog.recipes import Npm
from hopd.core.errors import HopdError


def unpack(package: Npm, node_programs: Path, scratch: Path, target: Path) -> None:
    """Puts the package's files in `target`. `node_programs` is the folder that has `node` and `npm`."""
    spec = f"{package.package}@{package.version}"
    env = os.environ | node_ca_env() | {"PATH": f"{node_programs}{os.pathsep}{os.environ.get('PATH', os.defpath)}"}

    def run(*argv: str) -> str:
        done = subprocess.run(
            argv, cwd=scratch, env=env, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", umask=0o022
        )
        if done.returncode != 0:
            detail = "\n".join(done.stderr.splitlines()[-20:])
            raise HopdError(f"{spec} could not be fetched", "mend what the lines below name", detail=detail)
        return done.stdout

    options = ("--json", "--ignore-scripts", "--no-update-notifier", "--cache=cache/npm")
    listing = json.loads(run("npm", "pack", *options, spec))
    (packed,) = listing.values() if isinstance(listing, dict) else listing
    if packed["integrity"] != package.integrity:
        raise HopdError(f"{spec} is not the file that hopd pins", "check the npm registry that this host uses")
    target.mkdir(parents=True)
    run("tar", "-xf", packed["filename"], "--strip-components=1", "-C", str(target))


def node_ca_env() -> dict[str, str]:
    """Returns the variable that points Node at the host's CA bundle. By default Node trusts only its built-in list."""
    bundle = os.environ.get("NODE_EXTRA_CA_CERTS") or ssl.get_default_verify_paths().cafile
    return {"NODE_EXTRA_CA_CERTS": bundle or "/etc/ssl/certs/ca-certificates.crt"}
