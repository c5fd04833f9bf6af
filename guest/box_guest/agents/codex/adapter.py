"""The Codex CLI, headless. It reads a repository's AGENTS.md by itself."""

import json
import re
from collections.abc import Iterator

from box_guest.agents.adapter import (
    FLEET_SERVER,
    Assignment,
    Event,
    Launch,
    Report,
    Steering,
    Step,
    fields_of,
    items_of,
    text_of,
)
from box_guest.commands.ask_hook import LONGEST_WAIT_MS
from box_guest.protocol.failure import CommandError

_WAITING = (
    "\nYour shell tool hands control back while a command still runs. Keep polling `box-guest ask` until it ends.\n"
)


def _trusting(folder: str) -> list[str]:
    """Returns the options that trust a folder for this run alone. Codex's own --trust would be saved for later runs."""
    project = f'{{{json.dumps(folder, ensure_ascii=False)}={{trust_level="trusted"}}}}'
    return [f"--config=projects={project}", "--dangerously-bypass-hook-trust"]


class Codex:
    steering: Steering | None = None
    prints_events = True

    def credentials_for(self, model: str | None) -> tuple[str, ...]:
        return ("OPENAI_API_KEY",)

    def launch(self, assignment: Assignment, folder: str) -> Launch:
        if assignment.tools is not None:
            raise CommandError("Codex has no list of tools to choose from", "leave out --tools")
        # The gateway refuses a search unless egress is open, and only OpenAI's own API has one.
        may_search = assignment.egress_is_open and not assignment.endpoint_api
        settings: dict[str, object] = {
            "model_provider": "hopd",
            "model_providers.hopd.name": "hopd",
            "model_providers.hopd.base_url": f"{assignment.gateway}/v1",
            "model_providers.hopd.wire_api": "responses",
            "model_providers.hopd.stream_idle_timeout_ms": LONGEST_WAIT_MS,
            "developer_instructions": assignment.brief + _WAITING,
            "shell_environment_policy.set.BASH_ENV": f"{assignment.scratch}/command-env",
            # A first-level bash whose stdin is a socket takes itself for a remote shell, and skips BASH_ENV.
            "shell_environment_policy.set.SHLVL": "1",
            # Analytics and plugins would call OpenAI's other hosts.
            "analytics.enabled": False,
            "features.plugins": False,
            "web_search": "live" if may_search else "disabled",
            # The default model searches by a request of its own, which Codex makes only if this is set.
            "model_providers.hopd.supports_standalone_web_search": may_search,
        }
        if assignment.context:
            settings["model_context_window"] = assignment.context
            settings["model_auto_compact_token_limit"] = assignment.context - assignment.longest_reply
        if assignment.spawn:
            settings |= {f"mcp_servers.hopd.{key}": value for key, value in FLEET_SERVER.items()}
        if assignment.effort:
            settings["model_reasoning_effort"] = assignment.effort
        argv = ["codex", "exec"]
        if assignment.conversation:
            argv.append("resume")
        argv += ["--json", "--skip-git-repo-check", "--dangerously-bypass-approvals-and-sandbox"]
        argv += [f"--config={key}={json.dumps(value, ensure_ascii=False)}" for key, value in settings.items()]
        if assignment.model:
            argv.append(f"--model={assignment.model}")
        if assignment.trust_repo:
            argv += _trusting(assignment.cwd)
        argv += [f"--image={image.path}" for image in assignment.images]
        argv.append("--")
        if assignment.conversation:
            argv.append(assignment.conversation)
        argv.append("-")  # The task comes on stdin.
        return Launch(argv, assignment.task)

    def conversation_files(self, conversation: str) -> list[str]:
        return [f".codex/sessions/*/*/*/*{conversation}*"]

    def is_heartbeat(self, event: Event) -> bool:
        return False

    def report(self, event: Event) -> Report | None:
        kind = event.get("type")
        item = fields_of(event.get("item"))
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
        kind = event.get("type")
        item = fields_of(event.get("item"))
        if kind == "error":
            yield Step("problem", text_of(event.get("message")))
        elif kind == "item.started" and item.get("type") == "command_execution":
            yield Step("tool", text_of(item.get("command")), "Bash", text_of(item.get("id")))
        elif kind == "item.completed" and item.get("type") == "agent_message":
            yield Step("text", text_of(item.get("text")))
        elif kind == "item.completed" and item.get("type") == "file_change":
            paths = (text_of(fields_of(change).get("path")) for change in items_of(item.get("changes")))
            yield Step("tool", " ".join(paths), "Edit")
        elif kind == "item.completed" and item.get("type") == "command_execution":
            output = text_of(item.get("aggregated_output"))
            call = text_of(item.get("id"))
            if item.get("exit_code"):
                yield Step("problem", f"Exit code {item['exit_code']}\n{output}", call=call)
            else:
                yield Step("output", output, call=call)


ADAPTER = Codex()
