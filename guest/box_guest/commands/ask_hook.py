"""usage: box-guest ask_hook

Claude Code runs this before a shell command that mentions `box-guest ask`. It lifts that command's timeout, since the
owner may take days to answer.
"""

import json
import sys

LONGEST_WAIT_MS = 24 * 86400 * 1000
"""Nearly the most that a JavaScript timer can hold."""


def run(_: list[str]) -> int:
    given = json.load(sys.stdin)["tool_input"]
    if "box-guest ask" in " ".join(given["command"].split()):
        change = {"hookEventName": "PreToolUse", "updatedInput": given | {"timeout": LONGEST_WAIT_MS}}
        json.dump({"hookSpecificOutput": change}, sys.stdout)
    return 0
