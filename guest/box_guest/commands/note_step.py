"""usage: box-guest note_step RUN

Claude Code runs this after each tool call that may have changed a file.
"""

import sys

from box_guest.saving.step_log import note


def run(words: list[str]) -> int:
    # The call comes as JSON, with its id after its input and its result. Importing `json` would double the cost.
    _, _, rest = sys.stdin.buffer.read().rpartition(b'"tool_use_id":"')
    call = rest.partition(b'"')[0].decode(errors="replace")
    note(words[0], "".join(call.split()))
    return 0
