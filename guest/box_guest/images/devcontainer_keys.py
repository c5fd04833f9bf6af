"""Sorts the keys of a dev container's settings: hopd acts on one, or it is for an editor, or the build fails."""

import json
import re
from typing import Any

from box_guest.protocol.failure import CommandError

CREATE_COMMANDS = ("onCreateCommand", "updateContentCommand", "postCreateCommand")
START_COMMANDS = ("postStartCommand", "postAttachCommand")
PROBE_FLAGS = {"loginInteractiveShell": "-lic", "loginShell": "-lc", "interactiveShell": "-ic", "none": ""}

_Kinds = dict[str, tuple[type, ...]]
_ENTRY_KINDS: _Kinds = {
    **dict.fromkeys(("remoteUser", "containerUser", "userEnvProbe"), (str,)),
    **dict.fromkeys(("containerEnv", "remoteEnv", "hostRequirements"), (dict,)),
    **dict.fromkeys(("capAdd", "securityOpt", "mounts"), (list,)),
    **dict.fromkeys(("init", "privileged", "overrideCommand"), (bool,)),
    **dict.fromkeys((*CREATE_COMMANDS, *START_COMMANDS), (str, list, dict)),
}
_FILE_KINDS: _Kinds = {
    **_ENTRY_KINDS,
    **dict.fromkeys(("image", "dockerFile", "context", "workspaceFolder", "workspaceMount"), (str,)),
    **dict.fromkeys(("build", "features"), (dict,)),
    **dict.fromkeys(("overrideFeatureInstallOrder", "runArgs"), (list,)),
    "initializeCommand": (str, list, dict),
    "dockerComposeFile": (str, list),
    "service": (str,),
    "runServices": (list,),
}
_BUILD_KINDS: _Kinds = {
    **dict.fromkeys(("dockerfile", "context", "target"), (str,)),
    "args": (dict,),
    "options": (list,),
    "cacheFrom": (str, list),
}
_KIND_NAMES = {str: "text", dict: "an object", list: "a list", bool: "true or false"}
_EDITOR_KEYS = (
    *("appPort", "customizations", "devPort", "extensions", "forwardPorts", "hostRequirements"),
    *("otherPortsAttributes", "portsAttributes", "secrets", "settings", "shutdownAction", "updateRemoteUserUID"),
    "waitFor",
)
_BUILD_OPTION = re.compile(r"--(no-cache|pull|network=host|platform=linux/amd64|add-host=.+|build-arg=\w+=.*)")
# Debuggers need the first two under Docker, and work in a box without them. A box always has an init.
_NEEDLESS_RUN_ARGUMENTS = re.compile(
    r"( (--cap-add[= ](CAP_)?SYS_PTRACE|--security-opt[= ](seccomp[=:]unconfined|label[=:]disable)"
    r"|--init|--rm|--net(work)?[= ]host|--platform[= ]linux/amd64|--(name|hostname|label)[= ]\S+)(?= |$))*"
)


def check_file(path: str, fields: dict[str, Any]) -> list[str]:
    """Raises CommandError if hopd cannot do all that the file asks. Returns the keys that do not bear on an image."""
    _check_kinds(path, fields, _FILE_KINDS)
    build = fields.get("build", {})
    _check_kinds(path, build, _BUILD_KINDS)
    unknown = [key for key in fields if key not in (*_FILE_KINDS, *_EDITOR_KEYS, "name", "$schema")]
    unknown += [f"build.{key}" for key in build if key not in _BUILD_KINDS]
    if unknown:
        raise unsupported(path, ", ".join(unknown), "check the spelling, or remove it")
    if build and not (build.get("dockerfile") or fields.get("dockerFile")):
        raise CommandError(f"{path} has build, but no build.dockerfile", "add it")
    if "dockerComposeFile" in fields:
        _check_beside_compose(path, fields)
    for option in build.get("options", []):
        if not _BUILD_OPTION.fullmatch(str(option)):
            raise unsupported(path, f"build.options {option}")
    run_arguments = "".join(f" {argument}" for argument in fields.get("runArgs", []))
    if needed := _NEEDLESS_RUN_ARGUMENTS.sub("", run_arguments).strip():
        raise unsupported(path, f"runArgs {needed}")
    check_entry(path, fields)
    editor_keys = [key for key in fields if key in _EDITOR_KEYS]
    return [*editor_keys, "build.cacheFrom"] if "cacheFrom" in build else editor_keys


def _check_beside_compose(path: str, fields: dict[str, Any]) -> None:
    if not fields["dockerComposeFile"] or "service" not in fields:
        raise CommandError(f"{path} needs both a dockerComposeFile and a service", "name the dev container's service")
    for key in ("image", "build", "dockerFile", "workspaceMount"):
        if key in fields:
            raise unsupported(path, f"{key} beside dockerComposeFile", "set that in the Compose file")


def check_entry(origin: str, fields: dict[str, Any]) -> None:
    """Raises CommandError if settings from the file, the image or a feature ask for what a box does not have."""
    _check_kinds(origin, fields, _ENTRY_KINDS)
    if re.search(r"(?<!\\)(\\\\)*+\\u0000|[\ud800-\udfff]", json.dumps(fields, ensure_ascii=False)):
        raise CommandError(f"{origin} has a character that a command cannot be given", "remove it")
    if fields.get("privileged"):
        raise unsupported(origin, "privileged", "for Docker inside, use a box of the docker image")
    if fields.get("overrideCommand") is False and "dockerComposeFile" not in fields:
        raise unsupported(origin, "overrideCommand: false", "start the image's command in postStartCommand")
    if fields.get("hostRequirements", {}).get("gpu") not in (None, False, "optional"):
        raise unsupported(origin, "hostRequirements.gpu")
    if fields.get("userEnvProbe", "none") not in PROBE_FLAGS:
        raise CommandError.unknown("userEnvProbe", fields["userEnvProbe"][:60], PROBE_FLAGS)
    for key, flag in (("capAdd", "--cap-add"), ("securityOpt", "--security-opt")):
        for value in fields.get(key, []):
            if not _NEEDLESS_RUN_ARGUMENTS.fullmatch(f" {flag}={value}"):
                raise unsupported(origin, f"{key} {value}")
    for mount in fields.get("mounts", []):
        options = mount_options(mount)
        if options.get("type", "volume") != "volume" or not options.get("target"):
            raise unsupported(origin, f"mounts {mount}", "use type=volume; send your own files with home set")


def mount_options(mount: object) -> dict[str, str]:
    """Returns the options of a mount, which is an object or text in the form of Docker's --mount."""
    if isinstance(mount, dict):
        return {name: str(value) for name, value in mount.items()}
    usual_names = {"src": "source", "dst": "target", "destination": "target"}
    options = (option.strip().partition("=") for option in str(mount).split(","))
    return {usual_names.get(name, name): value for name, _, value in options}


def _check_kinds(origin: str, fields: dict[str, Any], kinds: _Kinds) -> None:
    for key, allowed in kinds.items():
        if key in fields and not isinstance(fields[key], allowed):
            expected = " or ".join(_KIND_NAMES[kind] for kind in allowed)
            raise CommandError(f"{origin}: {key} must be {expected}", "correct it")


def unsupported(origin: str, what: str, hint: str = "remove it, or name another file with --file") -> CommandError:
    return CommandError(f"{origin[:200]}: {what[:200]} is not supported", hint)
