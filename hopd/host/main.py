"""The entry point of the `hopd` command. Every subcommand accepts every setting as a flag."""

import inspect
import os
import sys
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import anyio
from rich.console import Console

from hopd.core.errors import HopdError, UsageError
from hopd.doors import rendering, usage
from hopd.host import backup, catalog, doctor, quickstart, restore, serve, ssh_config, systemd, upkeep, users
from hopd.settings import Settings, config_file, load_settings
from hopd.system.linux import keep_capabilities_from_children

_FLAGS = {f"--{name.replace('_', '-')}": name for name in (*Settings.model_fields, "config")}


def settings_help() -> str:
    defaults = Settings()
    lines = [
        "Settings, each also a HOPD_* variable and a key in hopd.toml:",
        "  --config FILE",
        "      The hopd.toml to read.",
    ]
    for name, field in Settings.model_fields.items():
        default = getattr(defaults, name)
        shown_value = "VALUE" if default in (None, ()) else default
        lines.append(f"  --{name.replace('_', '-')} {shown_value}")
        lines.append(f"      {field.description}")
    return "\n".join(lines)


app = usage.make_app(
    "hopd", "Gives coding agents their own VMs.", version=lambda: version("hopd"), version_flags=["--version"]
)
app.command(serve.serve, help_epilogue=settings_help())
app.command(quickstart.quickstart)
app.command(catalog.app)
app.command(users.app)
app.command(ssh_config.ssh_config)
app.command(systemd.systemd_unit)
app.command(doctor.doctor)
app.command(backup.backup)
app.command(restore.restore)
app.command(upkeep.rotate_key)
app.command(upkeep.gc)


def overview() -> str:
    closing = "For options: hopd COMMAND --help. For settings: hopd serve --help."
    return f"usage: hopd COMMAND [SETTINGS]\n\n{usage.listing(app)}\n{closing}"


def split_settings(words: list[str]) -> tuple[dict[str, Any], list[str]]:
    """Returns the settings given on the command line, by name, and the words that are left for the command."""
    flags: dict[str, str] = {}
    rest = []
    remaining = iter(words)
    for word in remaining:
        flag, equals, value = word.partition("=")
        if flag not in _FLAGS:
            rest.append(word)
            continue
        if not equals:
            value = next(remaining, "--")
        if value.startswith("--"):
            raise UsageError(f"{flag} needs a value", "see hopd serve --help")
        name = _FLAGS[flag]
        if name == "egress_allow_private" and name in flags:  # Repeats of this flag add up. For others, the last wins.
            flags[name] += f",{value}"
        else:
            flags[name] = value
    return flags, rest


def run(words: list[str]) -> None:
    flags, rest = split_settings(words)
    if rest[:1] == ["help"]:
        rest = [*rest[1:], "--help"]
    if rest in ([], ["--help"], ["-h"]):
        print(overview())
        return
    command, arguments, injected = usage.parse(app, rest, Console(), "hopd", _FLAGS)
    if "settings" in injected:
        file = Path(flags.pop("config")) if "config" in flags else config_file(os.environ)
        command = partial(command, settings=load_settings(flags, file, os.environ))
    if inspect.iscoroutinefunction(command):
        anyio.run(lambda: command(*arguments.args, **arguments.kwargs), backend_options={"use_uvloop": True})
    else:
        command(*arguments.args, **arguments.kwargs)


def main() -> None:
    keep_capabilities_from_children()
    try:
        try:
            run(sys.argv[1:])
        except BrokenPipeError:
            os._exit(141)
        except OSError as error:
            subject = f"{error.filename}: " if error.filename else ""
            raise HopdError(f"{subject}{error.strerror or error}", "check the path, its owner and its disk") from error
    except HopdError as error:
        sys.stderr.write(rendering.error_text(error))
        sys.exit(error.exit_status)
    except KeyboardInterrupt:
        sys.exit(130)
