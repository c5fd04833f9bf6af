"""OpenCode, headless. It speaks both Anthropic's API and OpenAI's."""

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
    text_of,
)
from box_guest.commands.ask_hook import LONGEST_WAIT_MS
from box_guest.protocol import PLACEHOLDER
from box_guest.protocol.failure import CommandError

_DATABASE = ".local/share/opencode/opencode.db"
_ENV = {
    # Each of these would fetch something, which the box's egress policy may refuse or ask about.
    "OPENCODE_DISABLE_AUTOUPDATE": "1",
    "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1",
    "OPENCODE_DISABLE_LSP_DOWNLOAD": "1",
    "OPENCODE_DISABLE_MODELS_FETCH": "1",
    # A command that runs out of time is killed, and `box-guest ask` waits for as long as the owner takes.
    "OPENCODE_EXPERIMENTAL_BASH_DEFAULT_TIMEOUT_MS": str(LONGEST_WAIT_MS),
    # A first-level bash whose stdin is a socket takes itself for a remote shell, and skips BASH_ENV.
    "SHLVL": "1",
}
# OpenCode installs a library for plugins from npm at each start, unless npm is told to stay offline.
_WITHOUT_THE_REPOSITORYS_SET_UP = {"OPENCODE_DISABLE_PROJECT_CONFIG": "1", "npm_config_offline": "true"}
_WAITING = "\nGive `box-guest ask` no timeout, since the owner may take hours. Give one to any command that may hang.\n"
_KEYS = {"anthropic": "ANTHROPIC_API_KEY", "openai": "OPENAI_API_KEY"}
_MAKERS = {"anthropic": re.compile("anthropic/|claude"), "openai": re.compile(r"openai/|gpt|o\d")}
_LIBRARIES = {"anthropic": "@ai-sdk/anthropic", "openai": "@ai-sdk/openai-compatible"}
"""For an endpoint. The second speaks Chat Completions, which more servers have than the Responses API."""
_SUBJECTS = ("command", "pattern", "filePath", "url", "query", "description", "name")


def _model_settings(assignment: Assignment) -> dict[str, object]:
    """Returns the settings that choose the model, and that lead its requests to the gateway."""
    # The gateway holds a request through an outage or a budget question, and has its own limit for a silent API.
    options = {"baseURL": f"{assignment.gateway}/v1", "apiKey": PLACEHOLDER, "timeout": False, "headerTimeout": False}
    provider: dict[str, object] = {"options": options}
    model = assignment.model
    if assignment.endpoint_api:
        if not model:
            raise CommandError("OpenCode needs the name of the endpoint's model", "give --model, or set it with one")
        name = "hopd"
        limit = {"context": assignment.context or USUAL_CONTEXT, "output": assignment.longest_reply}
        models = {one: {"limit": limit} for one in (model, assignment.small_model or model)}
        provider |= {"npm": _LIBRARIES[assignment.endpoint_api], "models": models}
    else:
        name = next(maker for maker, key in _KEYS.items() if key == assignment.credential)
        if model:
            model = model.removeprefix(f"{name}/")
            provider["models"] = {model: {}}  # The model may be newer than OpenCode's own list.
    settings: dict[str, object] = {"provider": {name: provider}, "enabled_providers": [name]}
    if model:
        settings["model"] = f"{name}/{model}"
    if assignment.endpoint_api:
        settings["small_model"] = f"{name}/{assignment.small_model or model}"
    return settings


class OpenCode:
    steering: Steering | None = None
    prints_events = True

    def credentials_for(self, model: str | None) -> tuple[str, ...]:
        """A subscription's token is for Claude Code alone."""
        makers = [maker for maker, pattern in _MAKERS.items() if pattern.match(model or "")]
        return tuple(_KEYS[maker] for maker in makers or _KEYS)

    def launch(self, assignment: Assignment, folder: str) -> Launch:
        if assignment.tools is not None:
            raise CommandError("hopd cannot choose among OpenCode's tools", "leave out --tools")
        if assignment.effort:
            raise CommandError("OpenCode would ignore an effort that it does not know", "leave out --effort")
        settings = _model_settings(assignment) | {
            "instructions": [f"{folder}/brief.md", f"{assignment.scratch}/notes.md"],
            "shell": "/bin/bash",  # No other shell reads BASH_ENV.
            "share": "disabled",
            "snapshot": False,
            "agent": {"title": {"disable": True}},
        }
        if assignment.spawn:
            command = [FLEET_SERVER["command"], *FLEET_SERVER["args"]]
            settings["mcp"] = {"hopd": {"type": "local", "command": command, "timeout": LONGEST_WAIT_MS}}
        argv = ["opencode", "run", "--format=json", "--auto"]
        if assignment.conversation:
            argv.append(f"--session={assignment.conversation}")
        argv += [f"--file={image.path}" for image in assignment.images]
        env = _ENV | {"OPENCODE_CONFIG_CONTENT": json.dumps(settings), "BASH_ENV": f"{assignment.scratch}/command-env"}
        if not assignment.trust_repo:
            env |= _WITHOUT_THE_REPOSITORYS_SET_UP
        return Launch(argv, assignment.task, env, {"brief.md": assignment.brief + _WAITING})

    def conversation_files(self, conversation: str) -> list[str]:
        """All of a box's conversations are in one database."""
        return [_DATABASE, f"{_DATABASE}-wal"]

    def is_heartbeat(self, event: Event) -> bool:
        return False

    def report(self, event: Event) -> Report | None:
        part = fields_of(event.get("part"))
        conversation = text_of(event.get("sessionID"))
        match event.get("type"), part.get("reason"):
            case "step_start", _:
                return Report(conversation=conversation, at_work=True)
            case "text", _:
                return Report(result=text_of(part.get("text")))
            case "step_finish", "stop":
                return Report(ok=True)
            case "step_finish", "length":
                return Report(ok=False, reason="the model's reply was cut off at its limit of tokens")
            case "error", _:
                error = fields_of(event.get("error"))
                details = fields_of(error.get("data"))
                return Report(
                    ok=False,
                    conversation=conversation,
                    reason=text_of(details.get("message")) or text_of(error.get("name")),
                    credential_rejected=details.get("statusCode") == 401,
                    rate_limited=details.get("statusCode") == 429,
                )
        return None

    def steps(self, event: Event) -> Iterator[Step]:
        """OpenCode tells of a tool's use only once that has ended."""
        part = fields_of(event.get("part"))
        if event.get("type") == "text":
            yield Step("text", text_of(part.get("text")))
        elif event.get("type") == "tool_use":
            state = fields_of(part.get("state"))
            given = fields_of(state.get("input"))
            subject = next((key for key in _SUBJECTS if key in given), "")
            call = text_of(part.get("callID"))
            rest = {key: value for key, value in given.items() if key != subject}
            yield Step("tool", text_of(given.get(subject)), text_of(part.get("tool")).capitalize(), call, rest)
            output = text_of(state.get("output"))
            if state.get("status") == "error":
                yield Step("problem", text_of(state.get("error")), call=call)
            elif exit_code := fields_of(state.get("metadata")).get("exit"):
                yield Step("problem", f"Exit code {exit_code}\n{output}", call=call)
            else:
                yield Step("output", output, call=call)


ADAPTER = OpenCode()
