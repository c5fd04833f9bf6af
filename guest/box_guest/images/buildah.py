"""Runs buildah, as root. Its store is the cache of layers, and lasts as long as the box."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from box_guest.protocol import BOX_GUEST_FOLDER, SYSTEM_AUTHORITIES, TRUST_ENV
from box_guest.protocol.failure import CommandError

_REGISTRIES = 'unqualified-search-registries = ["docker.io"]\ncredential-helpers = ["hopd"]\n'
_AUTHORITIES_IN_A_STEP = "/run/hopd-authorities.crt"
"""The path at which each step of a build sees the box's certificate authorities."""


class Buildah:
    def __init__(self, scratch: str) -> None:
        if not shutil.which("buildah"):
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
            "PATH": f"/usr/sbin:/usr/bin:{BOX_GUEST_FOLDER}/box_guest/bin",
            "BUILDAH_NOPIVOT": "true",
            "TMPDIR": scratch,
        }

    def _run(self, *words: str, failure: str, hint: str = "", shown: bool = False) -> str:
        """Runs buildah, and returns its output. With `shown`, the output goes to stderr for the user instead."""
        argv = ["buildah", f"--storage-driver={self._store}", *words]
        output = sys.stderr if shown else subprocess.PIPE
        done = subprocess.run(argv, env=self._env, stdin=subprocess.DEVNULL, stdout=output, text=True)
        if done.returncode:
            raise CommandError(failure, hint or "the lines above say why", 1)
        return (done.stdout or "").strip()

    def pull(self, reference: str) -> str:
        """Pulls an image from its registry, and returns the image's id."""
        options = ["--tls-verify=false"] if reference.startswith("http://") else []
        name = reference.removeprefix("http://").removeprefix("https://").removeprefix("docker://")
        hint = "check its name and this box's egress; for a login: secret set --host REGISTRY NAME, with USER:PASSWORD"
        failure = f"{reference} could not be pulled"
        return self._run(
            "pull", "--policy=always", "--retry=1", *options, f"docker://{name}", failure=failure, hint=hint
        )

    def build(self, dockerfile: str, context: str, options: list[str]) -> str:
        """Builds an image from a Dockerfile, and returns the image's id."""
        trust = [f"--env={name}={_AUTHORITIES_IN_A_STEP}" for name in TRUST_ENV]
        trust.append(f"--volume={SYSTEM_AUTHORITIES}:{_AUTHORITIES_IN_A_STEP}:ro")
        self._run(
            *("build", "--layers", "--format=docker", "--network=host", "--retry=1", *trust, *options),
            *(f"--iidfile={self._scratch}/id", f"--file={os.path.abspath(dockerfile)}", os.path.abspath(context)),
            failure="the build failed",
            shown=True,
        )
        with open(f"{self._scratch}/id") as file:
            return file.read().strip().removeprefix("sha256:")

    def settings(self, image: str) -> dict[str, Any]:
        """Returns an image's ENV and WORKDIR. Raises CommandError if the image is not for linux/amd64."""
        details = json.loads(self._run("inspect", "--type=image", image, failure="the image cannot be read"))["OCIv1"]
        platform = f"{details.get('os') or 'linux'}/{details.get('architecture') or 'amd64'}"
        if platform != "linux/amd64":
            raise CommandError(f"the image is for {platform[:40]}", "use one for linux/amd64", 1)
        env = {}
        for variable in details["config"].get("Env") or ():
            name, _, value = variable.partition("=")
            if value != _AUTHORITIES_IN_A_STEP:  # `build` set these variables for its own steps.
                env[name] = value
        workdir = os.path.normpath(os.path.join("/", details["config"].get("WorkingDir") or ""))
        return {"env": env, "workdir": workdir if workdir.strip("/") else ""}

    @contextmanager
    def files_of(self, image: str) -> Iterator[str]:
        """Yields a folder that has a copy of an image's files. The caller may change them."""
        container = self._run("from", "--pull=never", "--quiet", image, failure="the image cannot be unpacked")
        try:
            yield self._run("mount", container, failure="the image cannot be unpacked")
        finally:
            self._run("rm", container, failure="the copy of the image could not be removed")
