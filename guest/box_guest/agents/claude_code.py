"""Claude Code, headless. Its behaviour differs between versions, which is why the recipe pins one."""

from collections.abc import Iterator

from box_guest.agents.adapter import BRIEF, Assignment, Event, Launch, Report, Step, fields_of, items_of, text_of
from box_guest.commands.tools import DEFAULT_TOOLS

_EFFORTS = ("low", "medium", "high", "xhigh", "max")
_A_WEEK_IN_MS = str(7 * 86400 * 1000)
_ENV = {
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "DISABLE_AUTOUPDATER": "1",
    # Otherwise a slow command, such as an ask, is moved to the background and the model goes on without its answer.
    "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": "1",
    "BASH_DEFAULT_TIMEOUT_MS": _A_WEEK_IN_MS,
    "BASH_MAX_TIMEOUT_MS": _A_WEEK_IN_MS,
    # Otherwise "@/etc/passwd" in a task pulls that file in.
    "CLAUDE_CODE_DISABLE_FILE_MENTIONS": "1",
}
_SUBJECTS = ("command", "pattern", "file_path", "notebook_path", "url", "query", "description", "skill")


class ClaudeCode:
    credentials: tuple[str, ...] = ("CLAUDE_CODE_OAUTH_TOKEN", "ANTHROPIC_API_KEY")

    def launch(self, assignment: Assignment, folder: str) -> Launch:
        # It only warns about a bad effort, and then runs at another.
        if assignment.effort not in (None, *_EFFORTS):
            raise ValueError(f"there is no effort {assignment.effort!r}; the efforts are {', '.join(_EFFORTS)}")
        rules = DEFAULT_TOOLS if assignment.tools is None else assignment.tools
        argv = [
            *("claude", "-p", "--output-format=stream-json", "--verbose", "--permission-mode=dontAsk"),
            # One says which tools exist and the other approves them.
            f"--tools={','.join(dict.fromkeys(rule.partition('(')[0] for rule in rules))}",
            f"--allowedTools={','.join(rules)}",
            # A repository's settings could run hooks or redirect the API. At home they are the user's settings too.
            f"--setting-sources={'' if assignment.cwd == '/home/dev' else 'user'}",
            "--strict-mcp-config",
            f"--append-system-prompt-file={folder}/brief.md",
            *([f"--model={assignment.model}"] if assignment.model else []),
            *([f"--effort={assignment.effort}"] if assignment.effort else []),
        ]
        # The first line keeps a task such as "/clear the cache" from being taken for a command.
        return Launch(argv, f"Task:\n{assignment.task}", _ENV, {"brief.md": BRIEF + assignment.instructions})

    def report(self, event: Event) -> Report | None:
        if event.get("type") != "result":
            return None
        # `subtype` says "success" even for a failed API call.
        ok = event.get("is_error") is False
        result, cost = event.get("result"), event.get("total_cost_usd")
        errors = "; ".join(filter(None, map(text_of, items_of(event.get("errors")))))
        return Report(
            ok=ok,
            result=result if isinstance(result, str) else None,
            reason="" if ok else text_of(result) or errors or text_of(event.get("terminal_reason")),
            cost_usd=float(cost) if isinstance(cost, int | float) and 0 <= cost < 1e9 else None,
            credential_rejected=not ok and event.get("api_error_status") == 401,
        )

    def steps(self, event: Event) -> Iterator[Step]:
        kind = event.get("type")
        # An `error` marks a message that the CLI made up, and the outcome will repeat it.
        if kind in ("assistant", "user") and not event.get("error"):
            for block in map(fields_of, items_of(fields_of(event.get("message")).get("content"))):
                if block.get("type") == "text" and kind == "assistant":
                    yield Step("text", text_of(block.get("text")))
                elif block.get("type") == "tool_use":
                    given = fields_of(block.get("input"))
                    subject = next((text_of(given[key]) for key in _SUBJECTS if key in given), "")
                    yield Step("tool", subject, text_of(block.get("name")))
                elif block.get("type") == "tool_result" and block.get("is_error"):
                    content = block.get("content")
                    parts = (text_of(fields_of(part).get("text")) for part in items_of(content))
                    yield Step("problem", text_of(content) or " ".join(parts))
        elif kind == "system" and event.get("subtype") == "api_retry":
            cause = event.get("error_status") or event.get("error")
            attempt = f"{event.get('attempt')} of {event.get('max_retries')}"
            yield Step("problem", f"the model's API failed ({cause}); retry {attempt}")


ADAPTER = ClaudeCode()
