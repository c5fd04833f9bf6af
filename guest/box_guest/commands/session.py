"""usage: box-guest session start [OPTIONS] [PROMPT]

Starts a conversation with this image's agent in the current folder, and prints
its id. The owner goes on with it by `session send`. A PROMPT of - is read from
stdin.

  --agent-cli A   claude-code, codex or opencode, in place of the image's agent
  --model M       A model's name or alias
  --endpoint NAME A model server that the owner has stored
  --effort E      How hard it thinks
  --tools LIST    Only these tools, joined by commas
  --trust-repo    Also run the repository's hooks and .mcp.json servers
"""

import os

from box_guest.commands.agent import read_task
from box_guest.commands.calls import call, show
from box_guest.protocol.failure import CommandError
from box_guest.protocol.run_options import SESSION_OPTIONS, parse
from box_guest.protocol.tools import split_tools


def run(words: list[str]) -> int:
    if words[:1] != ["start"]:
        raise CommandError.unknown("session command", words[0] if words else "", ["start"])
    if words[1:] in (["--help"], ["-h"]):
        show(1, __doc__)
        return 0
    words = words[1:]
    parsed = parse(words, SESSION_OPTIONS)
    prompt = " ".join(words[parsed.start : parsed.end])
    reply = call(
        "session.start",
        key=os.urandom(12).hex(),
        prompt=read_task(prompt) if prompt else None,
        cwd=os.getcwd(),
        model=parsed.options.get("--model"),
        agent_cli=parsed.options.get("--agent-cli"),
        endpoint=parsed.options.get("--endpoint"),
        effort=parsed.options.get("--effort"),
        tools=split_tools(parsed.options["--tools"]) if "--tools" in parsed.options else None,
        trust_repo="--trust-repo" in parsed.options,
    )
    show(1, reply["session"] + "\n")
    return 0
