"""Writes docs/commands.md from the commands themselves. `make format` runs it, and a test checks that it was run."""

import inspect
from importlib import import_module
from pathlib import Path

import hopd.host  # noqa: F401  It quiets asyncssh's warnings.
from box_guest import commands as guest
from hopd.api.table import SECTIONS
from hopd.doors import usage
from hopd.doors.cli import help
from hopd.host import main
from hopd.settings import Settings

PAGE = Path(__file__).parents[2] / "docs/commands.md"
_INTRODUCTION = """# Commands

`make format` writes this page from the commands' own help. Durations are `90s`, `10min`, `1h30m`, `2d`, `1w` or
seconds. Sizes are `512M` or `2G`.
"""


def _options(command):
    for argument in command.assemble_argument_collection(
        default_parameter=main.app.default_parameter, parse_docstring=False
    ):
        is_option = argument.field_info.kind is inspect.Parameter.KEYWORD_ONLY
        if is_option and argument.parse and argument.name != "--json":
            yield f"`{', '.join(argument.names)}{'' if argument.is_flag() else ' VALUE'}`: {argument.parameter.help}"


def _table(app):
    rows = (
        f"| `{usage.synopsis(path, command)}` | {'<br>'.join([command.help.rstrip('.') + '.', *_options(command)])} |\n"
        for path, command in usage.commands(app)
    )
    return "| Command | Does |\n|---|---|\n" + "".join(rows)


def _control_commands():
    tables = []
    for title, operations in SECTIONS.items():
        rows = []
        for operation in operations:
            if operation.is_command:
                options = [f"`{spelling}`: {text}" for spelling, text in help.options_of(operation).items()]
                rows.append(
                    f"| `{help.synopsis(operation)}` | {'<br>'.join([help.description(operation), *options])} |\n"
                )
        tables.append(f"### {title}\n\n| Command | Does |\n|---|---|\n{''.join(rows)}")
    return "\n".join(tables)


def _settings():
    def default(field):
        return "" if field.default_factory or field.default in (None, ()) else f"`{field.default}`"

    rows = (
        f"| `--{name.replace('_', '-')}` | {default(field)} | {field.description} |\n"
        for name, field in Settings.model_fields.items()
    )
    return "| Setting | Default | Is |\n|---|---|---|\n" + "".join(rows)


def render():
    in_a_box = "".join(f"```\n{import_module(f'box_guest.commands.{name}').__doc__}```\n\n" for name in guest._COMMANDS)
    return (
        f"{_INTRODUCTION}\n## ssh cli@HOST\n\nAll but `mcp` take `--json`.\n\n{_control_commands()}\n"
        f"## box-guest\n\n{in_a_box}## hopd\n\n{_table(main.app)}\n## Settings\n\n{_settings()}"
    )


if __name__ == "__main__":
    PAGE.write_text(render())
