"""Puts a Compose project's other services into a dev container's image. `box-guest sidecars` runs them from there."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from box_guest.images import users
from box_guest.images.buildah import DEFAULT_PATH, Buildah, Settings
from box_guest.images.compose import Compose, Service
from box_guest.programs import program_path
from box_guest.protocol import BOX_GUEST_FOLDER, SIDECARS, SIDECARS_READY
from box_guest.protocol.failure import CommandError

RUNNER = (f"{BOX_GUEST_FOLDER}/box_guest/bin/box-guest", "sidecars")


def add_sidecars(buildah: Buildah, compose: Compose, root: str, project_in_image: str) -> None:
    """Copies each sidecar's files into the image at `root`, beside a list that says how to run them."""
    os.mkdir(root + SIDECARS)
    definitions = []
    for service in compose.sidecars:
        print(f"adding {service.origin}", file=sys.stderr)
        image = buildah.pull(service.image) if service.image else buildah.build(*service.build_words())
        own_root = f"{root}{SIDECARS}/{service.name}.root"
        with buildah.copy_of(image) as copy:
            if subprocess.run([program_path("cp"), "--archive", copy.root, own_root]).returncode:
                raise CommandError(f"{service.origin} could not be copied", "the lines above say why", 1)
        users.add_hosts(own_root, ["localhost", *compose.host_names])
        definition = _definition(service, buildah.settings(image), own_root, project_in_image)
        definitions.append({**definition, "runs_once": _is_awaited_to_its_end(service, compose)})
    Path(f"{root}{SIDECARS}/list.json").write_text(json.dumps(definitions))


def _definition(service: Service, image: Settings, own_root: str, project_in_image: str) -> dict[str, Any]:
    fields = service.fields
    user = fields.get("user") or image.user or "0"
    account = users.find_account(own_root, user)
    if account is None:
        raise CommandError(f"{service.origin}: its image has no user {user[:60]!r}", "name another as its user")
    argv = command_of(service, image)
    if not argv:
        raise CommandError(f"{service.origin} has no command, and nor has its image", "give it one")
    binds = {
        mount["target"]: os.path.join(project_in_image, os.path.relpath(mount["source"]))
        for mount in service.mounts("bind")
    }
    group = user.partition(":")[2]
    return {
        "name": service.name,
        "argv": argv,
        "env": {"PATH": DEFAULT_PATH, "HOME": account.home, **image.env, **service.env},
        "cwd": fields.get("working_dir") or image.workdir or "/",
        "uid": account.uid,
        "gid": int(group) if group.isdecimal() else account.gid,
        "binds": binds,
        "folders": [mount["target"] for mount in service.mounts("volume")],
        "health": _health_command(fields.get("healthcheck", {})),
        "ports": image.tcp_ports,
        "stop_signal": fields.get("stop_signal") or image.stop_signal or "SIGTERM",
    }


def command_of(service: Service, image: Settings) -> list[str]:
    """Returns what Docker would run. An entrypoint of the service's own also sets the image's command aside."""
    if "entrypoint" in service.fields:
        return [*service.fields["entrypoint"], *service.fields.get("command", ())]
    return [*image.entrypoint, *service.fields.get("command", image.command)]


def _health_command(healthcheck: dict[str, Any]) -> list[str]:
    kind, *words = healthcheck.get("test") or ["NONE"]
    if kind == "NONE" or healthcheck.get("disable"):
        return []
    return ["/bin/sh", "-c", " ".join(words)] if kind == "CMD-SHELL" else words


def _is_awaited_to_its_end(service: Service, compose: Compose) -> bool:
    conditions = [
        other.fields.get("depends_on", {}).get(service.name, {}).get("condition")
        for other in (compose.main, *compose.sidecars)
    ]
    return "service_completed_successfully" in conditions


@contextmanager
def sidecars_running(buildah: Buildah, root: str) -> Iterator[None]:
    """Runs the sidecars of the image at `root` during the block, so that create commands can fill a database."""
    ready = Path(root + SIDECARS_READY)
    runner = subprocess.Popen([*RUNNER, root], stdin=subprocess.DEVNULL, stdout=sys.stderr)
    buildah.spared = runner.pid
    try:
        while not ready.exists():
            if runner.poll() is not None:
                raise CommandError("a Compose service did not start", "the lines above say why", 1)
            time.sleep(0.1)
        yield
    finally:
        runner.send_signal(signal.SIGTERM)
        runner.wait()
        buildah.spared = None
