"""Parses the value of `--tools`, whose quotes ssh may have dropped."""

from box_guest.protocol.failure import CommandError

TOOLS = (
    *("Bash", "Edit", "Write", "Read", "Glob", "Grep", "NotebookEdit", "WebFetch", "WebSearch", "Task", "Skill"),
    *("Agent", "CronCreate", "CronDelete", "CronList", "EnterWorktree", "ExitWorktree", "ListAgents", "Monitor"),
    *("ReportFindings", "ScheduleWakeup", "SendMessage", "TaskStop", "ToolSearch", "Workflow"),
    *("TaskCreate", "TaskGet", "TaskList", "TaskUpdate"),
)
MCP_PREFIX = "mcp__"
"""The prefix of MCP tools' names. `mcp__SERVER` names all of a server's tools, and `mcp__SERVER__TOOL` names one."""


def split_tools(text: str) -> list[str]:
    """Splits a list into the names of tools, each of which may have a rule, as in `Bash(git *)`.

    An unknown name is refused, because the agent would drop it silently.
    """
    tools = [""]
    depth = 0
    for character in text:
        if character == "(":
            depth += 1
        elif character == ")":
            depth -= 1
        if depth == 0 and (character == "," or character.isspace()):
            tools.append("")
        else:
            tools[-1] += character
    if depth:
        raise CommandError(f"the brackets in the tool list {text!r} do not match", "quote the list twice for ssh")
    tools = [tool for tool in tools if tool]
    for tool in tools:
        if not _is_tool(tool):
            raise CommandError.unknown("tool", tool, TOOLS)
    return tools


def read_tools(words: list[str]) -> tuple[str, int]:
    """Reads the list that follows `--tools`. Returns the tools, joined by commas, and the number of words used."""
    used = 1
    while used < len(words) and (words[used - 1].endswith(",") or _unclosed(" ".join(words[:used]))):
        used += 1
    if used == 1 and len(split_tools(words[0])) == 1:
        while used < len(words) and _only_tools(words[used]):
            used += 1
        # `--tools Bash Read the file` has two readings, unless what follows is clearly a whole task or an option.
        rest = words[used:]
        if used > 1 and rest and not _is_option_or_whole_task(rest[0]):
            raise CommandError(
                f"cannot tell whether {words[used - 1]!r} is a tool or starts the task",
                f"join the tools with commas, as in --tools {','.join(words[:used])}, or put -- before the task",
            )
    return ",".join(split_tools(" ".join(words[:used]))), used


def refuse_stray_list(task: list[str]) -> None:
    """Refuses a --tools list that was parsed as part of the task, which would leave the agent every default tool."""
    for index, word in enumerate(task):
        # The slice drops the `=` or the space after the option's name.
        following = " ".join(task[index : index + 2]).removeprefix("--tools")[1:]
        if word.partition("=")[0] == "--tools" and following.startswith(TOOLS):
            raise CommandError(
                "cannot tell where the tools end and the task goes on",
                "join the tools with commas and put --tools first, or put -- before the task",
            )


def _is_option_or_whole_task(word: str) -> bool:
    return word.startswith("--") or word == "-" or " " in word


def _unclosed(text: str) -> bool:
    return text.count("(") > text.count(")")


def _only_tools(word: str) -> bool:
    return all(map(_is_tool, word.rstrip(",").split(",")))


def _is_tool(rule: str) -> bool:
    return rule.partition("(")[0] in TOOLS or rule.startswith(MCP_PREFIX)
