"""Reads a dev container's Compose files, by way of Compose itself, which merges them and fills in their variables."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from graphlib import TopologicalSorter
from typing import Any

from box_guest.images.devcontainer_keys import check_entry, unsupported
from box_guest.protocol.failure import CommandError

_COMPOSE = "/opt/conda-forge/bin/docker-compose"
_MAX_SERVICES = 20
_KEYS_ACTED_ON = (
    *("build", "cap_add", "command", "container_name", "depends_on", "entrypoint", "environment", "healthcheck"),
    *("hostname", "image", "links", "network_mode", "networks", "privileged", "security_opt", "stop_signal"),
    *("user", "volumes", "working_dir"),
)
_NEEDLESS_KEYS = (
    *("expose", "init", "labels", "logging", "platform", "ports", "profiles", "pull_policy", "restart", "shm_size"),
    *("stdin_open", "stop_grace_period", "tty"),
)
"""These are about Docker's host, or ask for what every box has."""
_BUILD_KEYS = ("context", "dockerfile", "args", "target", "cache_from", "tags", "labels", "pull", "no_cache")


@dataclass(frozen=True)
class Service:
    name: str
    origin: str
    fields: dict[str, Any]
    """The service as `docker compose config` prints it, in which every setting has its longest form."""

    def build_words(self) -> tuple[str, str, list[str]]:
        """Returns the arguments for `Buildah.build`: the Dockerfile, its context, and more options."""
        build = self.fields["build"]
        options = [f"--build-arg={name}={value}" for name, value in build.get("args", {}).items() if value is not None]
        if build.get("target"):
            options.append(f"--target={build['target']}")
        return os.path.join(build["context"], build.get("dockerfile", "Dockerfile")), build["context"], options

    @property
    def image(self) -> str | None:
        """The image to start from, or None if a Dockerfile makes that."""
        return None if "build" in self.fields else self.fields["image"]

    @property
    def env(self) -> dict[str, str]:
        return {name: value for name, value in self.fields.get("environment", {}).items() if value is not None}

    def mounts(self, kind: str) -> list[dict[str, Any]]:
        return [mount for mount in self.fields.get("volumes", []) if mount["type"] == kind]


class Compose:
    """A Compose project. One service is the dev container, and so becomes the box. The others are its sidecars."""

    def __init__(self, files: list[str], main: str, wanted: list[str] | None) -> None:
        """`wanted` is the file's runServices. Raises CommandError if a service asks for what hopd lacks."""
        described = _read(files)
        services = {name: Service(name, f"the Compose service {name}", fields) for name, fields in described.items()}
        for name in (main, *(wanted or ())):
            if name not in services:
                raise CommandError.unknown("Compose service", str(name)[:60], services)
        in_order = _with_what_they_need([main, *(services if wanted is None else wanted)], services)
        if len(in_order) > _MAX_SERVICES:
            raise CommandError(f"a dev container may have {_MAX_SERVICES} services", "name fewer in runServices")
        for service in in_order:
            _check_keys(service)
        self.main = services[main]
        self.sidecars = [service for service in in_order if service.name != main]
        """Each comes after those that it depends on."""
        self.host_names = list(dict.fromkeys(name for service in in_order for name in _host_names(service)))
        self._check_mounts()

    def place_of_the_project(self, project: str) -> str | None:
        """Returns where the main service mounts the project, whose folder is called `project`."""
        here = os.getcwd()
        for mount in self.main.mounts("bind"):
            if mount["source"] == here:
                return str(mount["target"])
            if mount["source"] == os.path.dirname(here):
                return os.path.join(mount["target"], project)
        return None

    def main_settings(self) -> dict[str, Any]:
        """Returns the main service's settings under the keys that devcontainer.json has for them."""
        volumes = [{"type": "volume", "target": mount["target"]} for mount in self.main.mounts("volume")]
        settings = {"containerEnv": self.main.env, "mounts": volumes}
        return {**settings, "containerUser": self.main.fields.get("user", "")}

    def _check_mounts(self) -> None:
        here = os.getcwd()
        binds = self.main.mounts("bind")
        others = [mount for mount in binds if mount["source"] not in (here, os.path.dirname(here))] or binds[1:]
        if others:
            what = f"volumes {others[0]['target']}"
            raise unsupported(self.main.origin, what, "mount only the project; send your own files with home set")
        mounted_by: dict[str, str] = {}
        for service in (self.main, *self.sidecars):
            for mount in service.mounts("volume"):
                if "source" in mount and mounted_by.setdefault(mount["source"], service.name) != service.name:
                    what = f"sharing the volume {mount['source']} with {mounted_by[mount['source']]}"
                    raise unsupported(service.origin, what, "mount a folder of the project in both")
        for service in self.sidecars:
            for mount in service.mounts("bind"):
                if os.path.commonpath([mount["source"], here]) != here:
                    raise unsupported(service.origin, f"volumes {mount['target']}", "mount only the project's files")


def _read(files: list[str]) -> dict[str, dict[str, Any]]:
    """Returns the services by name. Compose gets none of the builder's variables, which include secrets."""
    if not os.path.exists(_COMPOSE):
        hint = "rm --purge image-builder; and the operator runs hopd catalog build"
        raise CommandError("this builder is too old to read Compose files", hint, 1)
    options = [f"--file={file}" for file in files]
    argv = [_COMPOSE, "--project-name=devcontainer", *options, "config", "--format=json"]
    done = subprocess.run(argv, env={}, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=sys.stderr)
    if done.returncode:
        raise CommandError("dockerComposeFile could not be read", "the lines above say why", 1)
    # Compose doubles each dollar sign, so that what it prints can be read again.
    services: dict[str, dict[str, Any]] = json.loads(done.stdout.replace(b"$$", b"$")).get("services", {})
    return {
        name: {key: value for key, value in fields.items() if value is not None} for name, fields in services.items()
    }


def _with_what_they_need(names: list[str], services: dict[str, Service]) -> list[Service]:
    """Returns those services and all that they depend on, each after its dependencies. Compose has refused cycles."""
    needs: dict[str, list[str]] = {}
    waiting = list(names)
    while waiting:
        name = waiting.pop(0)
        if name not in needs:
            needs[name] = [needed for needed in services[name].fields.get("depends_on", {}) if needed in services]
            waiting += needs[name]
    return [services[name] for name in TopologicalSorter(needs).static_order()]


def _check_keys(service: Service) -> None:
    fields = service.fields
    known = (*_KEYS_ACTED_ON, *_NEEDLESS_KEYS)
    unknown = [key for key in fields if key not in known and not key.startswith("x-")]
    unknown += [f"build.{key}" for key in fields.get("build", {}) if key not in _BUILD_KEYS]
    for mount in fields.get("volumes", []):
        if mount["type"] not in ("bind", "volume"):
            unknown.append(f"volumes of the type {mount['type']}")
    for network in fields.get("networks", {}).values():
        unknown += [f"networks.{key}" for key in network or () if key != "aliases"]
    if fields.get("network_mode") == "none":
        unknown.append("network_mode: none")
    if unknown:
        raise unsupported(service.origin, ", ".join(unknown), "remove it, or leave the service out of runServices")
    same_in_a_devcontainer = {"privileged": "privileged", "cap_add": "capAdd", "security_opt": "securityOpt"}
    check_entry(service.origin, {same: fields[key] for key, same in same_in_a_devcontainer.items() if key in fields})


def _host_names(service: Service) -> list[str]:
    """Returns the names by which this service is reached, and those by which it reaches others."""
    fields = service.fields
    names = [service.name, fields.get("hostname"), fields.get("container_name")]
    names += [link.rpartition(":")[2] for link in fields.get("links", [])]
    for network in fields.get("networks", {}).values():
        names += (network or {}).get("aliases", [])
    return [name for name in names if name]
