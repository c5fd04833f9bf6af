"""usage: box-guest ask_hook

Claude Code runs this before a shell command that mentions `box-guest`. It lifts the timeout of `ask`, since the owner
may take days to answer, and of `fleet wait`.
"""

import json
import sys

LONGEST_WAIT_MS = 24 * 86400 * 1000
"""A wait of 24 days, which is nearly the most that a JavaScript timer can hold."""


def run(_: list[str]) -> int:
    tool_input = json.load(sys.stdin)["tool_input"]
    command = " ".join(tool_input["command"].split())
    if "box-guest ask" in command or "box-guest fleet wait" in command:
        change = {"hookEventName": "PreToolUse", "updatedInput": tool_input | {"timeout": LONGEST_WAIT_MS}}
        json.dump({"hookSpecificOutput": change}, sys.stdout)
    return 0
