"""usage: box-guest ask_hook

Claude Code runs this before a shell command that mentions `box-guest`. It lifts the timeout of `ask`, since the owner
may take days to answer, and of `fleet wait`.
"""

import json
import sys

LONGEST_WAIT_MS = 24 * 86400 * 1000
"""Nearly the most that a JavaScript timer can hold."""


def run(_: list[str]) -> int:
    given = json.load(sys.stdin)["tool_input"]
    if any(f"box-guest {it}" in " ".join(given["command"].split()) for it in ("ask", "fleet wait")):
        change = {"hookEventName": "PreToolUse", "updatedInput": given | {"timeout": LONGEST_WAIT_MS}}
        json.dump({"hookSpecificOutput": change}, sys.stdout)
    return 0
