"""The help of the control commands. The command reference is written from the same pieces."""

from hopd.api.fields import Door
from hopd.api.operation import Operation
from hopd.api.parameters import Parameter, parameters_of
from hopd.api.table import OPERATIONS, SECTIONS
from hopd.doors import rendering

PROGRAM = "ssh cli@HOST"
HELP_FLAGS = ("--help", "-h")
COMMANDS = {name: operation for name, operation in OPERATIONS.items() if operation.is_command}
_INTRODUCTION = f"""\
usage: {PROGRAM} COMMAND [--json]
       ssh NAME[.WORKSPACE][:IMAGE[:SIZE]]@HOST [COMMAND]  (makes the box)
"""
_CLOSING = f"""
To start an agent:  ssh fixer:claude-code@HOST box-guest agent "fix the tests"
For a command's options:  {PROGRAM} help COMMAND
"""


def synopsis(operation: Operation) -> str:
    """Returns the command with its arguments, such as `continue BOX [TEXT]`."""
    words = [operation.name]
    for parameter in parameters_of(operation.request, Door.CLI):
        if parameter.argument:
            words.append(_argument_in_a_synopsis(parameter))
    return " ".join(words)


def _argument_in_a_synopsis(parameter: Parameter) -> str:
    name = parameter.name_in(Door.CLI)
    if parameter.is_list:
        return f"{name}…"
    return name if parameter.is_required or parameter.gives_way else f"[{name}]"


def description(operation: Operation) -> str:
    """Returns what the command does, and what it reads on stdin."""
    sentences = [f"{operation.help}."]
    for parameter in parameters_of(operation.request, Door.CLI):
        if parameter.from_stdin and parameter.is_always_on_stdin:
            sentences.append(f"It reads {parameter.from_stdin.what} on stdin.")
    if operation.takes_a_tar:
        sentences.append("It reads a tar on stdin.")
    return " ".join(sentences)


def options_of(operation: Operation) -> dict[str, str]:
    """Returns the help of each option, under its spelling."""
    options = {}
    for parameter in parameters_of(operation.request, Door.CLI):
        if not parameter.flags:
            continue
        spelling = ", ".join(parameter.flags)
        if not parameter.is_switch:
            spelling += " VALUE"
        options[spelling] = parameter.help
        if parameter.is_list:
            options[spelling] += " May repeat."
        if parameter.key == "check":
            options[spelling] += " Put -- after it."
    return options


def _arguments_of(operation: Operation) -> dict[str, str]:
    arguments = {}
    for parameter in parameters_of(operation.request, Door.CLI):
        if parameter.argument:
            from_stdin = " With -, it is read from stdin." if parameter.argument.from_stdin_as else ""
            arguments[parameter.name_in(Door.CLI)] = parameter.help + from_stdin
    return arguments


def command_help(operation: Operation, width: int) -> str:
    entries = _arguments_of(operation) | options_of(operation)
    if operation.reply is not None:
        entries["--json"] = "Print JSON."
    column = max(map(len, entries), default=0)
    listing = "".join(rendering.wrapped(f"  {name:{column}}  ", text, width) for name, text in entries.items())
    heading = f"usage: {PROGRAM} {synopsis(operation)} [OPTIONS]"
    return f"{heading}\n\n{rendering.wrapped('', description(operation), width)}\n{listing}"


def _listing(operations: list[Operation]) -> str:
    """Returns a line for each command, with the first sentence of its help."""
    column = max(len(synopsis(operation)) for operation in COMMANDS.values())
    commands = (operation for operation in operations if operation.is_command)
    return "".join(f"  {synopsis(command):{column}}  {command.help.partition('. ')[0]}\n" for command in commands)


def group_help(group: str) -> str:
    """Returns the help of a word that only starts commands, such as `secret`."""
    members = [operation for name, operation in COMMANDS.items() if name.startswith(f"{group} ")]
    return f"usage: {PROGRAM} {group} COMMAND\n\n{_listing(members)}"


def overview() -> str:
    sections = "".join(f"\n{title}:\n{_listing(operations)}" for title, operations in SECTIONS.items())
    return _INTRODUCTION + sections + _CLOSING
