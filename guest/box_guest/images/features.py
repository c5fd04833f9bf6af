"""Installs a dev container's features, by way of the reference implementation, @devcontainers/cli.

That program fetches the features, puts them in order and writes a Dockerfile. It then calls Docker to build the file.
Here it calls a stand-in, which only notes the arguments, and buildah does the build.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path

from box_guest.images.buildah import SEARCH_PATH, Buildah
from box_guest.images.devcontainer import Devcontainer
from box_guest.protocol import SYSTEM_AUTHORITIES
from box_guest.protocol.failure import CommandError

_REFERENCE_CLI = ("/opt/conda-forge/bin/node", "/opt/cli/devcontainer.js")
_KEYS = ("features", "overrideFeatureInstallOrder", "remoteUser", "containerUser")
# The versions are high enough that the program uses BuildKit's mounts, and asks for no other frontend.
_STAND_IN = r"""#!/bin/sh
case "$1 $2" in
    "buildx version" | "version "* | "-v "*) echo 26.0.0 ;;
    "inspect "*) cat "$HOME/image.json" ;;
    "buildx build") printf '%s\0' "$@" > "$HOME/arguments" ;;
    *) echo "the builder has no docker $1" >&2; exit 1 ;;
esac
"""


def add_features(buildah: Buildah, scratch: str, devcontainer: Devcontainer, base: str) -> str:
    """Returns the id of an image that has the features on top of `base`. Its label has an entry for each."""
    if not devcontainer.fields.get("features"):
        return base
    if not os.path.exists(_REFERENCE_CLI[1]):
        raise CommandError(
            "this builder is too old to install features",
            "rm --purge image-builder; and the operator runs hopd catalog build",
            1,
        )
    home = Path(scratch, "features")
    _prepare(home)
    settings = buildah.settings(base)
    env = [f"{name}={value}" for name, value in settings.env.items()]
    config = {"User": settings.user, "Env": env, "Labels": settings.labels}
    described = {"Id": base, "Os": "linux", "Architecture": "amd64", "Config": config}
    (home / "image.json").write_text(json.dumps([described]))
    _write_dockerfile(home, devcontainer, base)
    arguments = (home / "arguments").read_text().split("\0")[:-1]
    pairs = list(pairwise(arguments))
    options = [f"{flag}={value}" for flag, value in pairs if flag in ("--build-arg", "--build-context", "--target")]
    options.remove("--build-arg=BUILDKIT_INLINE_CACHE=1")
    context = arguments[-1]
    os.makedirs(context, exist_ok=True)
    return buildah.build(dict(pairs)["-f"], context, options)


def _prepare(home: Path) -> None:
    """Makes the folder that is the program's home, and holds its temporary files."""
    (home / ".docker").mkdir(parents=True)
    (home / ".docker/config.json").write_text('{"credsStore": "hopd"}')
    (home / "docker").write_text(_STAND_IN)
    (home / "docker").chmod(0o755)
    # Without a recent copy of this list of advisories, every build would call containers.dev.
    (home / "devcontainercli-root").mkdir()
    (home / "devcontainercli-root/control-manifest.json").write_text("{}")


def _write_dockerfile(home: Path, devcontainer: Devcontainer, base: str) -> None:
    """Runs the program on a file that has only the features, in the place of the project's own."""
    given = Path(devcontainer.path).absolute()
    name = ".devcontainer" if given.name.startswith(".") else "devcontainer"
    config = given.with_name(f"{name}.json")
    lock = given.with_name(f"{name}-lock.json")
    top = next((folder.parent for folder in config.parents if folder.name == ".devcontainer"), config.parent)
    argv = [*_REFERENCE_CLI, "build", f"--docker-path={home}/docker", f"--workspace-folder={top}", f"--config={config}"]
    # A file can name any variable as ${localEnv:NAME}, so the program does not get the builder's, which has secrets.
    env = {
        "PATH": SEARCH_PATH,
        "HOME": str(home),
        "TMPDIR": str(home),
        "NODE_EXTRA_CA_CERTS": SYSTEM_AUTHORITIES,
        "HOPBOX_LOGINS": os.environ.get("HOPBOX_LOGINS", "{}"),
    }
    fields = {key: _expanded(devcontainer, devcontainer.fields[key]) for key in _KEYS if key in devcontainer.fields}
    if devcontainer.compose and (user := devcontainer.compose.main.fields.get("user")):
        fields.setdefault("containerUser", user)
    print("fetching the features", file=sys.stderr)
    with _restored_afterwards(config), _restored_afterwards(lock):
        config.write_text(json.dumps({"image": base, **fields}))
        done = subprocess.run(argv, env=env, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
    if done.returncode == 0:
        return
    for line in done.stderr.splitlines():
        print(line, file=sys.stderr)
    reason = "they could not be fetched"
    with suppress(ValueError, KeyError):
        reason = json.loads(done.stdout)["message"]
    hint = "check their names and this box's egress; for a login: secret set --host REGISTRY NAME, with USER:PASSWORD"
    raise CommandError(f"{devcontainer.path}: features: {reason}", hint, 1)


def _expanded(devcontainer: Devcontainer, value: object) -> object:
    if isinstance(value, dict):
        return {name: _expanded(devcontainer, inner) for name, inner in value.items()}
    return devcontainer.expanded(value) if isinstance(value, str) else value


@contextmanager
def _restored_afterwards(path: Path) -> Iterator[None]:
    before = path.read_bytes() if path.exists() else None
    try:
        yield
    finally:
        if before is None:
            path.unlink(missing_ok=True)
        else:
            path.write_bytes(before)
