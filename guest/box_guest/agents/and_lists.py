"""Makes a line such as `cd app && make test` stop a script when it fails, which `set -e` alone does not."""

import re
import subprocess

_IS_A_CONDITION = re.compile(r"\s*(\[|\(\(|!|(test|[ef]?grep|command|which|type|hash)\s)|.*&&.*\bexit\b")
"""Matches a line that uses `&&` to mean "if", such as `[ -f .env ] && . ./.env`."""
_PASS_ON_THE_STATUS = "(exit $?); "
_MOST_LISTS = 200
"""Each costs a reading of the script, so those past this many are left as they are."""


def stopping_at_failed_lists(script: str) -> str:
    """Returns the script with a command after each list that is not a condition, which fails if the list has.

    That command is put at the start of the next line, so bash's messages keep their line numbers.
    """
    lines = script.split("\n")
    lists = [number for number, line in enumerate(lines[:-1]) if "&&" in line and not _IS_A_CONDITION.match(line)]
    ends = {_end_of_the_command(lines, number) for number in lists[:_MOST_LISTS]}
    return "\n".join(_PASS_ON_THE_STATUS + line if number - 1 in ends else line for number, line in enumerate(lines))


def _end_of_the_command(lines: list[str], number: int) -> int | None:
    """Returns the number of the line that ends this line's command, or None if that is inside something larger."""
    while number + 1 < len(lines) and lines[number].rstrip().endswith(("\\", "&&", "|")):
        number += 1
    # Only bash can tell whether a line is in quotes, a here-document or a block. It then complains of the early end.
    so_far = "\n".join(lines[: number + 1]) + "\n"
    parsed = subprocess.run(["bash", "-n"], input=so_far.encode(errors="replace"), capture_output=True)
    return None if parsed.returncode or parsed.stderr else number
