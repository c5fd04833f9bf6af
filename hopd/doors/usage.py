"""Parses a command line with cyclopts, and says what is wrong with one in hopd's own way."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import cyclopts
from rich.console import Console

from hopd.core.errors import UsageError, suggest


def make_app(name: str, help: str, **options: Any) -> cyclopts.App:
    return cyclopts.App(
        name=name,
        help=help,
        help_formatter="plain",
        help_format="plaintext",
        version_flags=options.pop("version_flags", []),
        default_parameter=cyclopts.Parameter(negative=()),
        **options,
    )


def subcommands(app: cyclopts.App) -> list[str]:
    return [name for name in app if not name.startswith("-")]


def commands(app: cyclopts.App, path: str = "") -> list[tuple[str, cyclopts.App]]:
    """Each with its words, such as "secret set"."""
    if app.default_command:
        return [(path.strip(), app)]
    return [command for name in subcommands(app) for command in commands(app[name], f"{path} {name}")]


def synopsis(path: str, command: cyclopts.App) -> str:
    assert command.default_command
    parameters = inspect.signature(command.default_command).parameters.values()
    return " ".join([path, *(_spelled(it) for it in parameters if it.kind < it.KEYWORD_ONLY and it.name != "extra")])


def listing(app: cyclopts.App) -> str:
    """A line for each command, with the first sentence of its help."""
    entries = [
        (synopsis(path, command), command.help.partition(". ")[0].rstrip(".")) for path, command in commands(app)
    ]
    width = max(len(name) for name, _ in entries)
    return "".join(f"  {name:{width}}  {summary}\n" for name, summary in entries)


def _spelled(parameter: inspect.Parameter) -> str:
    name = parameter.name.upper() + "…" * (parameter.kind is parameter.VAR_POSITIONAL)
    return name if parameter.default is parameter.empty else f"[{name}]"


def parse(
    app: cyclopts.App, tokens: list[str], console: Console, program: str, other_options: Iterable[str] = ()
) -> tuple[Callable[..., Any], inspect.BoundArguments, dict[str, Any]]:
    chain, apps, rest = app.parse_commands(tokens)
    usage = f"see {' '.join([program, *chain])} --help"
    if rest and not rest[0].startswith("-") and (choices := subcommands(apps[-1])):
        raise UsageError(f"there is no command {' '.join([*chain, rest[0][:60]])!r}", suggest(rest[0], choices, usage))
    if (
        rest
        and rest[0].startswith("-")
        and subcommands(apps[-1])
        and rest[0] not in (*app.help_flags, *app.version_flags)
    ):
        raise UsageError(f"{rest[0][:60]} must follow a command", usage)
    try:
        return app.parse_args(tokens, console=console, error_console=console, exit_on_error=False, print_error=False)
    except cyclopts.UnusedCliTokensError:
        # They are not quoted back, in case one is a secret.
        raise UsageError(f"there are too many words after {' '.join(chain) or program}", usage) from None
    except cyclopts.UnknownOptionError as error:
        option = (error.token.keyword or error.token.value).partition("=")[0][:60]
        names = [name for argument in error.argument_collection for name in argument.names if argument.parse]
        choices = [name for name in (*names, *other_options) if name[0] == "-"]
        raise UsageError(f"there is no option {option}", suggest(option, choices, usage)) from None
    except cyclopts.MissingArgumentError as error:
        name = error.argument.name if error.argument else "an argument"
        raise UsageError(
            f"{name} needs a value" if name[0] == "-" else f"{' '.join(chain)} needs {name}", usage
        ) from None
    except cyclopts.CycloptsError as error:
        message = " ".join(str(error).split()).rstrip(".")
        raise UsageError(message[:1].lower() + message[1:300], usage) from None
