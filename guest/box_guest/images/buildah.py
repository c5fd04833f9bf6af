"""Runs buildah, as root. Its store is the cache of layers, and lasts as long as the box."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from box_guest.images import dockerfile, strays
from box_guest.protocol import BOX_GUEST_FOLDER, SYSTEM_AUTHORITIES, TRUST_ENV
from box_guest.protocol.failure import CommandError

_REGISTRIES = 'unqualified-search-registries = ["docker.io"]\ncredential-helpers = ["hopd"]\n'
_AUTHORITIES_IN_A_STEP = "/run/hopd-authorities.crt"
"""The path at which each step of a build sees the box's certificate authorities."""
_TRUST_OPTIONS = (
    *(f"--env={name}={_AUTHORITIES_IN_A_STEP}" for name in TRUST_ENV),
    f"--volume={SYSTEM_AUTHORITIES}:{_AUTHORITIES_IN_A_STEP}:ro",
)
_TAG_BEFORE_DIGEST = re.compile(r":[\w.-]+(?=@)")
_WRITABLE_MOUNT = re.compile(r"--mount=(?!\S*type=(cache|tmpfs))(\S*,)?(rw|readwrite)\b")
_CACHE_MOUNTS = "/var/lib/containers/cache-mounts"
"""Keeps what steps put in a cache mount. buildah would keep that among its temporary files, which go with the build."""
DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
"""What Docker gives a container whose image sets no PATH."""
SEARCH_PATH = f"/usr/local/bin:/usr/sbin:/usr/bin:{BOX_GUEST_FOLDER}/box_guest/bin"


@dataclass(frozen=True)
class Settings:
    """What an image says about the processes that run in it."""

    env: dict[str, str]
    workdir: str
    user: str
    labels: dict[str, str]
    entrypoint: list[str]
    command: list[str]
    tcp_ports: list[int]
    stop_signal: str


def without_trust(env: dict[str, str]) -> dict[str, str]:
    """Returns `env` without the variables that were set so that a build's steps trust the box's authorities."""
    return {name: value for name, value in env.items() if value != _AUTHORITIES_IN_A_STEP}


class Buildah:
    def __init__(self, scratch: str) -> None:
        if not shutil.which("buildah", path=SEARCH_PATH):
            raise CommandError("this box's image has no buildah", "rm it; and the operator runs hopd catalog build", 1)
        self._scratch = scratch
        settings = f"{scratch}/registries.conf"
        with open(settings, "w") as file:
            file.write(_REGISTRIES)
        with open("/proc/mounts") as mounts:
            # Overlays cannot be stacked, so in a container each layer is a whole copy.
            self._store = "overlay" if " / ext4 " in mounts.read() else "vfs"
        self._env = os.environ | {
            "CONTAINERS_REGISTRIES_CONF": settings,
            "BUILDAH_ISOLATION": "chroot",
            "PATH": SEARCH_PATH,
            "BUILDAH_NOPIVOT": "true",
        }
        self.spared: int | None = None
        """The id of a process that is meant to outlive the build's steps."""
        strays.inherit_orphans()

    def run(self, *words: str, failure: str, hint: str = "", shown: bool = False, temporary: str = "") -> str:
        """Runs buildah, and returns its output. With `shown`, the output goes to stderr for the user instead."""
        argv = ["buildah", f"--storage-driver={self._store}", *words]
        env = self._env | {"TMPDIR": temporary or self._scratch}
        with tempfile.TemporaryFile(dir=self._scratch) as kept:
            output = sys.stderr if shown else kept
            process = subprocess.Popen(argv, env=env, stdin=subprocess.DEVNULL, stdout=output)
            if strays.wait_and_clear_up(process, self.spared):
                raise CommandError(failure, hint or "the lines above say why", 1)
            kept.seek(0)
            return kept.read().decode(errors="surrogateescape").strip()

    def pull(self, reference: str) -> str:
        """Pulls an image from its registry, and returns the image's id."""
        options = ["--tls-verify=false"] if reference.startswith("http://") else []
        name = reference.removeprefix("http://").removeprefix("https://").removeprefix("docker://")
        name = _TAG_BEFORE_DIGEST.sub("", name)  # The digest decides, as in Docker. buildah refuses to have both.
        hint = "check its name and this box's egress; for a login: secret set --host REGISTRY NAME, with USER:PASSWORD"
        failure = f"{reference} could not be pulled"
        return self.run(
            "pull", "--policy=always", "--retry=1", *options, f"docker://{name}", failure=failure, hint=hint
        )

    def build(self, path: str, context: str, options: Sequence[str] = ()) -> str:
        """Builds an image from the Dockerfile at `path`, and returns the image's id."""
        folder = tempfile.mkdtemp(dir=self._scratch)
        scripts = f"{folder}/scripts"
        os.mkdir(scripts)
        os.chmod(scripts, 0o755)
        text = dockerfile.adapt(path, scripts)
        with open(f"{folder}/Dockerfile", "w", errors="surrogateescape", newline="") as adapted:
            adapted.write(text)
        for ignore_file in (f"{path}.dockerignore", f"{path}.containerignore"):
            if os.path.isfile(ignore_file):
                options = [f"--ignorefile={os.path.abspath(ignore_file)}", *options]
        # A writable bind mount is an overlay among buildah's temporary files. In a container, only memory can hold one.
        needs_memory = self._store == "vfs" and _WRITABLE_MOUNT.search(text)
        with tempfile.TemporaryDirectory(dir="/dev/shm" if needs_memory else self._scratch) as temporary:
            os.makedirs(_CACHE_MOUNTS, exist_ok=True)
            os.symlink(_CACHE_MOUNTS, f"{temporary}/buildah-cache-0")
            self.run(
                *("build", "--layers", "--format=docker", "--network=host", "--retry=1", *_TRUST_OPTIONS, *options),
                f"--volume={scripts}:{dockerfile.SCRIPTS_IN_A_STEP}:ro",
                *(f"--iidfile={folder}/id", f"--file={folder}/Dockerfile", os.path.abspath(context)),
                failure="the build failed",
                shown=True,
                temporary=temporary,
            )
        with open(f"{folder}/id") as file:
            return file.read().strip().removeprefix("sha256:")

    def settings(self, image: str) -> Settings:
        """Returns an image's settings. Raises CommandError if the image is not for linux/amd64."""
        details = json.loads(self.run("inspect", "--type=image", image, failure="the image cannot be read"))["OCIv1"]
        platform = f"{details.get('os') or 'linux'}/{details.get('architecture') or 'amd64'}"
        if platform != "linux/amd64":
            raise CommandError(f"the image is for {platform[:40]}", "use one for linux/amd64", 1)
        config: dict[str, Any] = details["config"]
        env = dict(variable.partition("=")[::2] for variable in config.get("Env") or ())
        workdir = os.path.normpath(os.path.join("/", config.get("WorkingDir") or ""))
        exposed = [port.removesuffix("/tcp") for port in config.get("ExposedPorts") or ()]
        return Settings(
            env=without_trust(env),
            workdir=workdir if workdir.strip("/") else "",
            user=config.get("User") or "",
            labels=config.get("Labels") or {},
            entrypoint=config.get("Entrypoint") or [],
            command=config.get("Cmd") or [],
            tcp_ports=[int(port) for port in exposed if port.isdecimal()],
            stop_signal=config.get("StopSignal") or "",
        )

    @contextmanager
    def copy_of(self, image: str, local_names: Sequence[str] = ()) -> Iterator["WorkingCopy"]:
        """Yields a copy of an image's files. For a command that is run there, `local_names` lead to this machine."""
        hosts = [f"--add-host={name}:127.0.0.1" for name in local_names]
        name = self.run("from", "--pull=never", "--quiet", *hosts, image, failure="the image cannot be unpacked")
        try:
            yield WorkingCopy(self, name, self.run("mount", name, failure="the image cannot be unpacked"))
        finally:
            self.run("rm", name, failure="the copy of the image could not be removed")


@dataclass
class WorkingCopy:
    _buildah: Buildah
    _name: str
    root: str
    """The builder's folder that has the files."""

    def add(self, source: str, target: str, owner: str) -> None:
        """Copies all that is in the builder's folder `source` to `target`, whatever a .dockerignore says."""
        words = ("copy", "--quiet", f"--chown={owner}", self._name, source, target)
        self._buildah.run(*words, failure=f"{target} could not be made in the image")

    def execute(
        self,
        argv: list[str],
        user: str,
        env: dict[str, str],
        cwd: str,
        failure: str,
        hint: str = "",
        shown: bool = True,
    ) -> str:
        """Runs a command in the copy. It returns the command's output, unless that is shown to the user."""
        variables = (f"--env={name}={value}" for name, value in env.items())
        options = ("--network=host", f"--user={user}", f"--workingdir={cwd}", *_TRUST_OPTIONS, *variables)
        return self._buildah.run("run", *options, self._name, "--", *argv, failure=failure, hint=hint, shown=shown)
