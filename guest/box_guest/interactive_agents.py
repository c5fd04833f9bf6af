"""Configures `claude` and `codex` for use by hand in a box: they skip their first-run questions and use the gateway."""

import json
import os

from box_guest.protocol import GATEWAY_PORT, PLACEHOLDER, TOOLS_MOUNT

_CODEX_DEFAULTS = "/etc/codex/config.toml"


def _is_installed(command: str) -> bool:
    return any(os.path.exists(f"{folder}/bin/{command}") for folder in ("/usr/local", TOOLS_MOUNT))


def set_up_claude(home: str) -> str | None:
    """Adds hopd's settings to the user's in Claude Code's state file. Returns the file's path if it has changed."""
    if not _is_installed("claude"):
        return None
    path = f"{home}/.claude.json"
    try:
        before = "{}"
        if os.path.exists(path):
            with open(path, "rb") as file:
                before = json.dumps(json.load(file))
        state = json.loads(before) | {"hasCompletedOnboarding": True}
        approved = state.setdefault("customApiKeyResponses", {}).setdefault("approved", [])
        approved += [] if PLACEHOLDER in approved else [PLACEHOLDER]
        # Claude Code still asks whether to trust a repository below the home folder, as it does on a laptop.
        state.setdefault("projects", {}).setdefault(home, {})["hasTrustDialogAccepted"] = True
        # Requests to Anthropic's other hosts would carry the placeholder, or raise questions under the `ask` policy.
        state.setdefault("env", {}).setdefault("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1")
    except (ValueError, TypeError, AttributeError):
        return None  # Claude Code says what is wrong with the file.
    if json.dumps(state) == before:
        return None
    with open(f"{path}.new", "w") as new:
        os.fchmod(new.fileno(), 0o600)
        json.dump(state, new, indent=2)
    os.replace(f"{path}.new", path)
    return path


def set_up_codex(home: str) -> None:
    """Writes Codex's system-wide defaults, which the user's own ~/.codex/config.toml overrides."""
    if _is_installed("codex") and not os.path.exists(_CODEX_DEFAULTS):
        os.makedirs(os.path.dirname(_CODEX_DEFAULTS), exist_ok=True)
        settings = {
            "model_provider": "hopd",
            "model_providers.hopd.name": "hopd",
            "model_providers.hopd.base_url": f"http://127.0.0.1:{GATEWAY_PORT}/v1",
            "model_providers.hopd.wire_api": "responses",
            f"projects.{json.dumps(home)}.trust_level": "trusted",
            "sandbox_mode": "danger-full-access",  # The box already isolates Codex.
            # The gateway refuses a request that offers this tool, unless the box's egress is open.
            "web_search": "disabled",
            "check_for_update_on_startup": False,
            "analytics.enabled": False,
            "features.plugins": False,
            # Codex's background server needs Codex to be installed in another way.
            "features.daemon_auto_start": False,
        }
        with open(_CODEX_DEFAULTS, "w") as file:
            file.writelines(f"{key} = {json.dumps(value)}\n" for key, value in settings.items())
