"""Configures the agents for use by hand in a box."""

from box_guest.agents import module_of
from box_guest.agents.manifests import AGENTS


def set_up(home: str) -> list[str]:
    """Writes each agent's settings, as far as the caller may. Returns the files in the home that have changed."""
    changed = (module_of(name, "by_hand").set_up(home) for name, agent in AGENTS.items() if agent.has_settings_by_hand)
    return [path for path in changed if path]
