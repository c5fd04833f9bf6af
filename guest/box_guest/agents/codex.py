"""The Codex CLI, headless. It reads a repository's AGENTS.md by itself."""

import json
import re
from collections.abc import Iterator

from box_guest.agents.adapter import BRIEF, Assignment, Event, Launch, Report, Step, fields_of, items_of, text_of

_A_WEEK_IN_MS = 7 * 86400 * 1000
_WAITING = (
    "\nYour shell tool hands control back while a command still runs. Keep polling `box-guest ask` until it ends.\n"
)


class Codex:
    credentials: tuple[str, ...] = ("OPENAI_API_KEY",)
    prints_events = True

    def launch(self, assignment: Assignment, folder: str) -> Launch:
        if assignment.tools is not None:
            raise ValueError("Codex has no list of tools to choose from; leave out --tools")
        settings = {
            "model_provider": "hopd",
            "model_providers.hopd.name": "hopd",
            "model_providers.hopd.base_url": f"{assignment.gateway}/v1",
            "model_providers.hopd.env_key": "OPENAI_API_KEY",
            "model_providers.hopd.wire_api": "responses",
            "model_providers.hopd.stream_idle_timeout_ms": _A_WEEK_IN_MS,
            "developer_instructions": BRIEF + _WAITING,
            # These would call its maker's other hosts, or have the API search the web.
            "analytics.enabled": False,
            "features.plugins": False,
            "web_search": "disabled",
            **({"model_reasoning_effort": assignment.effort} if assignment.effort else {}),
        }
        argv = [
            *("codex", "exec", *(["resume"] if assignment.conversation else [])),
            *("--json", "--skip-git-repo-check", "--dangerously-bypass-approvals-and-sandbox"),
            *(f"--config={key}={json.dumps(value, ensure_ascii=False)}" for key, value in settings.items()),
            *([f"--model={assignment.model}"] if assignment.model else []),
            *("--", *([assignment.conversation] if assignment.conversation else []), "-"),
        ]
        return Launch(argv, assignment.task)

    def report(self, event: Event) -> Report | None:
        kind, item = event.get("type"), fields_of(event.get("item"))
        if kind == "thread.started":
            return Report(conversation=text_of(event.get("thread_id")))
        if kind == "item.completed" and item.get("type") == "agent_message":
            return Report(result=text_of(item.get("text")))
        if kind == "turn.failed":
            reason = text_of(fields_of(event.get("error")).get("message"))
            limited = bool(re.search(r"usage limit|status:? 429\b", reason))
            return Report(ok=False, reason=reason, credential_rejected="status 401" in reason, rate_limited=limited)
        return Report(ok=True) if kind == "turn.completed" else None

    def steps(self, event: Event) -> Iterator[Step]:
        kind, item = event.get("type"), fields_of(event.get("item"))
        if kind == "error":
            yield Step("problem", text_of(event.get("message")))
        elif kind == "item.started" and item.get("type") == "command_execution":
            yield Step("tool", text_of(item.get("command")), "Bash", text_of(item.get("id")))
        elif kind == "item.completed" and item.get("type") == "agent_message":
            yield Step("text", text_of(item.get("text")))
        elif kind == "item.completed" and item.get("type") == "file_change":
            yield Step(
                "tool", " ".join(text_of(fields_of(it).get("path")) for it in items_of(item.get("changes"))), "Edit"
            )
        elif kind == "item.completed" and item.get("type") == "command_execution":
            output, call = text_of(item.get("aggregated_output")), text_of(item.get("id"))
            if item.get("exit_code"):
                yield Step("problem", f"Exit code {item['exit_code']}\n{output}", call=call)
            else:
                yield Step("output", output, call=call)


ADAPTER = Codex()
