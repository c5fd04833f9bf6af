"""Claude Code, headless. Its behaviour differs between versions, which is why the recipe pins one."""

from collections.abc import Iterator

from box_guest.agents.adapter import BRIEF, Assignment, Event, Launch, Report, Step, fields_of, items_of, text_of
from box_guest.commands.tools import DEFAULT_TOOLS

_A_WEEK_IN_MS = str(7 * 86400 * 1000)
_ENV = {
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "DISABLE_AUTOUPDATER": "1",
    # Otherwise a slow command, such as an ask, is moved to the background and the model goes on without its answer.
    "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": "1",
    "BASH_DEFAULT_TIMEOUT_MS": _A_WEEK_IN_MS,
    "BASH_MAX_TIMEOUT_MS": _A_WEEK_IN_MS,
    # The gateway holds a request while the owner is asked about a budget, and has its own limit for a silent API.
    "API_TIMEOUT_MS": _A_WEEK_IN_MS,
    # Otherwise "@/etc/passwd" in a task pulls that file in.
    "CLAUDE_CODE_DISABLE_FILE_MENTIONS": "1",
}
_SUBJECTS = ("command", "pattern", "file_path", "notebook_path", "url", "query", "description", "skill")


class ClaudeCode:
    credentials: tuple[str, ...] = ("CLAUDE_CODE_OAUTH_TOKEN", "ANTHROPIC_API_KEY")
    prints_events = True

    def launch(self, assignment: Assignment, folder: str) -> Launch:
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
            *([f"--resume={assignment.conversation}"] if assignment.conversation else []),
        ]
        return Launch(
            argv,
            # The first line keeps a task such as "/clear the cache" from being taken for a command.
            f"Task:\n{assignment.task}",
            _ENV | {"ANTHROPIC_BASE_URL": assignment.gateway},
            {"brief.md": BRIEF + assignment.instructions},
            # It would go on at another effort.
            fatal_warning="Unknown --effort",
        )

    def report(self, event: Event) -> Report | None:
        kind, limit = event.get("type"), fields_of(event.get("rate_limit_info"))
        if kind == "system" and event.get("subtype") == "init":
            return Report(conversation=text_of(event.get("session_id")))
        if kind == "rate_limit_event" and limit.get("status") == "rejected":
            moment = limit.get("resetsAt")
            return Report(resets_at=moment) if isinstance(moment, int | float) and 0 < moment < 1e10 else None
        if kind != "result":
            return None
        # `subtype` says "success" even for a failed API call.
        ok, result = event.get("is_error") is False, event.get("result")
        errors = "; ".join(filter(None, map(text_of, items_of(event.get("errors")))))
        return Report(
            ok=ok,
            result=result if isinstance(result, str) else None,
            reason="" if ok else text_of(result) or errors or text_of(event.get("terminal_reason")),
            credential_rejected=not ok and event.get("api_error_status") == 401,
            rate_limited=not ok and event.get("api_error_status") == 429,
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
                    subject = next((key for key in _SUBJECTS if key in given), "")
                    rest = {key: value for key, value in given.items() if key != subject}
                    yield Step(
                        "tool", text_of(given.get(subject)), text_of(block.get("name")), text_of(block.get("id")), rest
                    )
                elif block.get("type") == "tool_result":
                    content = block.get("content")
                    parts = (text_of(fields_of(part).get("text")) for part in items_of(content))
                    said, call = text_of(content) or " ".join(parts), text_of(block.get("tool_use_id"))
                    yield Step("problem" if block.get("is_error") else "output", said, call=call)
        elif kind == "system" and event.get("subtype") == "api_retry":
            cause = event.get("error_status") or event.get("error")
            attempt = f"{event.get('attempt')} of {event.get('max_retries')}"
            yield Step("problem", f"the model's API failed ({cause}); retry {attempt}")


ADAPTER = ClaudeCode()
