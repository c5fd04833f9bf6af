"""Claude Code, headless. Its behaviour differs between versions, which is why the recipe pins one."""

import json
import re
from collections.abc import Iterator

from box_guest.agents.adapter import (
    FLEET_SERVER,
    USUAL_CONTEXT,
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
from box_guest.agents.claude_code.steering import READS_ONLY, ClaudeCodeSteering, subject_key, user_message
from box_guest.commands.ask_hook import LONGEST_WAIT_MS
from box_guest.protocol import BOX_GUEST_FOLDER, PLACEHOLDER
from box_guest.protocol.tools import MCP_PREFIX

_ENV = {
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "DISABLE_AUTOUPDATER": "1",
    # With this, no settings file can choose another provider, address, proxy or key.
    "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST": "1",
    "CLAUDE_CODE_ENABLE_TODO_TOOLS": "1",
    # A command keeps the usual two minutes, unless the model or `ask_hook` asks for more.
    "BASH_MAX_TIMEOUT_MS": str(LONGEST_WAIT_MS),
    # The daemon decides how long to wait for what is left in the background.
    "CLAUDE_CODE_PRINT_BG_WAIT_CEILING_MS": "0",
    # The gateway holds a request through an outage or a budget question, and has its own limit for a silent API.
    "API_TIMEOUT_MS": str(LONGEST_WAIT_MS),
    "API_FORCE_IDLE_TIMEOUT": "0",
    # Otherwise "@/etc/passwd" in a task pulls that file in.
    "CLAUDE_CODE_DISABLE_FILE_MENTIONS": "1",
}
_SCRIPTS = f"{BOX_GUEST_FOLDER}/box_guest/bin"
_ASK_HOOK = {"type": "command", "if": "Bash(*box-guest*)", "command": f"{_SCRIPTS}/ask-hook"}
_NEED_A_LASTING_SESSION = "CronCreate,CronDelete,CronList,ScheduleWakeup"
"""Tools that schedule later work, and so need a session that outlasts the run."""
_ALIAS = re.compile(r"(default|best|fable|opus|opusplan|sonnet|haiku)(\[1m\])?")
_AGENT_TASKS = {"local_agent", "local_workflow"}


def _tool_options(rules: list[str] | None) -> list[str]:
    """Returns the options that give Claude Code the tools in the user's list, or its usual tools if there is no list.

    The box already confines the agent, so permissions are checked only where the user's list needs that.
    """
    if rules is None:
        # Glob and Grep exist only if they are named.
        options = ["--allowedTools=Glob,Grep", f"--disallowedTools={_NEED_A_LASTING_SESSION}"]
        return ["--permission-mode=bypassPermissions", *options]
    built_in = dict.fromkeys(rule.partition("(")[0] for rule in rules if not rule.startswith(MCP_PREFIX))
    names_mcp = any(rule.startswith(MCP_PREFIX) for rule in rules)
    has_patterns = any("(" in rule for rule in rules)
    mode = "dontAsk" if names_mcp or has_patterns else "bypassPermissions"
    # --tools says which tools exist, and --allowedTools approves them.
    options = [f"--permission-mode={mode}", f"--tools={','.join(built_in)}", f"--allowedTools={','.join(rules)}"]
    if not names_mcp:
        options.append("--strict-mcp-config")
    return options


def _model_env(assignment: Assignment) -> dict[str, str]:
    """Returns the variables that tell Claude Code about a model which is not Anthropic's, or is on an endpoint."""
    model = assignment.model or ""
    env = {}
    if assignment.endpoint_api and model and not _ALIAS.fullmatch(model):
        # Subagents and background jobs ask for a model by its class.
        env = {f"ANTHROPIC_DEFAULT_{size}_MODEL": model for size in ("FABLE", "OPUS", "SONNET", "HAIKU")}
    if assignment.small_model:
        env["ANTHROPIC_DEFAULT_HAIKU_MODEL"] = assignment.small_model
    is_unknown = bool(model) and "claude" not in model and not _ALIAS.fullmatch(model)
    if assignment.context or is_unknown:  # Claude Code would take an unknown model to have a million tokens.
        env["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] = str(assignment.context or USUAL_CONTEXT)
        env["CLAUDE_CODE_MAX_OUTPUT_TOKENS"] = str(assignment.longest_reply)
    return env


def _settings(assignment: Assignment) -> dict[str, object]:
    hooks: dict[str, object] = {"PreToolUse": [{"matcher": "Bash", "hooks": [_ASK_HOOK]}]}
    if assignment.notes_steps_as:
        note = {"type": "command", "command": f"{_SCRIPTS}/box-guest note_step {assignment.notes_steps_as}"}
        after_a_call = [{"matcher": f"^(?!({'|'.join(READS_ONLY)})$)", "hooks": [note]}]
        hooks |= {"PostToolUse": after_a_call, "PostToolUseFailure": after_a_call}
    return {
        "hooks": hooks,
        # Otherwise WebFetch first asks Anthropic's host about each domain, which the egress policy may not admit.
        "skipWebFetchPreflight": True,
        # Otherwise a second model is paid to judge each command of a planning agent, and may let it write.
        "useAutoModeDuringPlan": False,
    }


def _denial(call: Event) -> dict[str, str]:
    tool_input = fields_of(call.get("tool_input"))
    return {"tool": text_of(call.get("tool_name")), "subject": text_of(tool_input.get(subject_key(tool_input)))}


def _tool_use_step(block: Event) -> Step:
    tool_input = fields_of(block.get("input"))
    key_of_the_subject = subject_key(tool_input)
    subject = text_of(tool_input.get(key_of_the_subject))
    rest = {key: value for key, value in tool_input.items() if key != key_of_the_subject}
    return Step("tool", subject, text_of(block.get("name")), text_of(block.get("id")), rest)


def _tool_result_step(block: Event) -> Step:
    content = block.get("content")  # This is either a string or a list of parts.
    parts = (text_of(fields_of(part).get("text")) for part in items_of(content))
    text = text_of(content) or " ".join(parts)
    return Step("problem" if block.get("is_error") else "output", text, call=text_of(block.get("tool_use_id")))


class ClaudeCode:
    steering: Steering | None = ClaudeCodeSteering()
    prints_events = True

    def credentials_for(self, model: str | None) -> tuple[str, ...]:
        return ("CLAUDE_CODE_OAUTH_TOKEN", "ANTHROPIC_API_KEY")

    def launch(self, assignment: Assignment, folder: str) -> Launch:
        """Returns how to start Claude Code. `in_box.py` adds what depends on the box's files."""
        # A list of tools that names no MCP server is meant to leave them all out.
        allows_mcp = not assignment.tools or any(rule.startswith(MCP_PREFIX) for rule in assignment.tools)
        argv = ["claude", "-p", "--output-format=stream-json", "--verbose", f"--settings={folder}/settings.json"]
        argv += ["--input-format=stream-json", *_tool_options(assignment.tools)]
        if assignment.only_plans:
            # Of an option that is given twice, the last counts. hopd itself asks for the approval, after the run.
            argv += ["--permission-mode=plan", "--disallowedTools=ExitPlanMode"]
        if assignment.spawn and allows_mcp:
            mcp_config = json.dumps({"mcpServers": {"hopd": FLEET_SERVER}})
            argv.append(f"--mcp-config={mcp_config}")
        if assignment.model:
            argv.append(f"--model={assignment.model}")
        if assignment.effort:
            argv.append(f"--effort={assignment.effort}")
        if assignment.conversation:
            argv.append(f"--resume={assignment.conversation}")
        # These variables go in settings.json too, since that outranks the `env` in a trusted repository's settings.
        pinned = (
            _ENV
            | _model_env(assignment)
            | {
                "ANTHROPIC_BASE_URL": assignment.gateway,
                "CLAUDE_CODE_SHELL_PREFIX": f"{assignment.scratch}/run-command",
            }
        )
        credential = assignment.credential or "ANTHROPIC_API_KEY"
        return Launch(
            argv,
            # The first line keeps a task such as "/clear the cache" from being taken for a command.
            user_message(f"Task:\n{assignment.task}", assignment.images),
            pinned | {credential: PLACEHOLDER, "CLAUDE_ENV_FILE": f"{assignment.scratch}/repository-env"},
            {"brief.md": assignment.brief, "settings.json": json.dumps(_settings(assignment) | {"env": pinned})},
            # After this warning, Claude Code would go on at an effort other than the one asked for.
            fatal_warning="Unknown --effort",
        )

    def conversation_files(self, conversation: str) -> list[str]:
        return [f".claude/projects/*/{conversation}*", f".claude/tasks/{conversation}"]

    def is_heartbeat(self, event: Event) -> bool:
        return event.get("type") == "tool_progress"

    def report(self, event: Event) -> Report | None:
        kind = event.get("type")
        limit = fields_of(event.get("rate_limit_info"))
        if kind == "system" and event.get("subtype") == "init":
            return Report(conversation=text_of(event.get("session_id")), at_work=True)
        if kind == "system" and event.get("subtype") == "background_tasks_changed":
            kinds = {text_of(fields_of(task).get("task_type")) for task in items_of(event.get("tasks"))}
            if kinds & _AGENT_TASKS:
                return Report(background="agents")
            return Report(background="commands" if kinds else "")
        if kind == "command_lifecycle" and event.get("state") == "started":
            return Report(took_message=text_of(event.get("command_uuid")))
        if kind == "rate_limit_event" and limit.get("status") == "rejected":
            moment = limit.get("resetsAt")
            return Report(resets_at=moment) if isinstance(moment, int | float) and 0 < moment < 1e10 else None
        if kind == "user" and any(step.call for step in self.steps(event)):
            return Report(used_a_tool=True)
        if kind != "result":
            return None
        # Go by `is_error`, since `subtype` says "success" even for a failed API call.
        ok = event.get("is_error") is False
        result = event.get("result")
        errors = "; ".join(filter(None, map(text_of, items_of(event.get("errors")))))
        return Report(
            ok=ok,
            result=result if isinstance(result, str) else None,
            reason="" if ok else text_of(result) or errors or text_of(event.get("terminal_reason")),
            credential_rejected=not ok and event.get("api_error_status") == 401,
            rate_limited=not ok and event.get("api_error_status") == 429,
            denials=[_denial(fields_of(call)) for call in items_of(event.get("permission_denials"))],
        )

    def steps(self, event: Event) -> Iterator[Step]:
        kind = event.get("type")
        # An `error` marks a message that the CLI made up, and the outcome will repeat it.
        if kind in ("assistant", "user") and not event.get("error"):
            message = fields_of(event.get("message"))
            for block in map(fields_of, items_of(message.get("content"))):
                if block.get("type") == "text" and kind == "assistant":
                    yield Step("text", text_of(block.get("text")))
                elif block.get("type") == "tool_use":
                    yield _tool_use_step(block)
                elif block.get("type") == "tool_result":
                    yield _tool_result_step(block)
        elif kind == "system" and event.get("subtype") == "api_retry":
            cause = event.get("error_status") or event.get("error")
            attempt = f"{event.get('attempt')} of {event.get('max_retries')}"
            yield Step("problem", f"the model's API failed ({cause}); retry {attempt}")


ADAPTER = ClaudeCode()
