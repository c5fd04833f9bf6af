"""Configures `claude` for use by hand in a box: it skips its first-run questions and uses the gateway."""

import json
import os

from box_guest.agents import packs
from box_guest.agents.manifests import AGENTS
from box_guest.protocol import PLACEHOLDER


def set_up(home: str) -> str | None:
    """Adds hopd's settings to the user's in Claude Code's state file. Returns the file's path if it has changed."""
    agent = AGENTS["claude-code"]
    if not (packs.is_in_the_image(agent) or os.path.exists(packs.folder_of(agent, home))):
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
