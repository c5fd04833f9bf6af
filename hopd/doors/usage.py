"""Parses the `hopd` command's line with cyclopts, and says what is wrong with one in hopd's own way."""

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
    """Returns each command with its words, such as "secret set"."""
    if app.default_command:
        return [(path.strip(), app)]
    return [command for name in subcommands(app) for command in commands(app[name], f"{path} {name}")]


def synopsis(path: str, command: cyclopts.App) -> str:
    assert command.default_command
    parameters = inspect.signature(command.default_command).parameters.values()
    arguments = [parameter for parameter in parameters if parameter.kind < parameter.KEYWORD_ONLY]
    return " ".join([path, *map(_spelled, arguments)])


def listing(app: cyclopts.App) -> str:
    """Returns a line for each command, with the first sentence of its help."""
    entries = [
        (synopsis(path, command), command.help.partition(". ")[0].rstrip(".")) for path, command in commands(app)
    ]
    width = max(len(name) for name, _ in entries)
    return "".join(f"  {name:{width}}  {summary}\n" for name, summary in entries)


def _spelled(parameter: inspect.Parameter) -> str:
    name = parameter.name.upper()
    if parameter.kind is parameter.VAR_POSITIONAL:
        name += "…"
    return name if parameter.default is parameter.empty else f"[{name}]"


def parse(
    app: cyclopts.App, tokens: list[str], console: Console, program: str, other_options: Iterable[str] = ()
) -> tuple[Callable[..., Any], inspect.BoundArguments, dict[str, Any]]:
    chain, apps, rest = app.parse_commands(tokens)
    usage = f"see {' '.join([program, *chain])} --help"
    choices = subcommands(apps[-1])
    if rest and choices:
        word = rest[0][:60]
        if not word.startswith("-"):
            raise UsageError(f"there is no command {' '.join([*chain, word])!r}", suggest(word, choices, usage))
        if word not in (*app.help_flags, *app.version_flags):
            raise UsageError(f"{word} must follow a command", usage)
    try:
        return app.parse_args(tokens, console=console, error_console=console, exit_on_error=False, print_error=False)
    except cyclopts.UnusedCliTokensError:
        # The words are not quoted back, in case one is a secret.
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
