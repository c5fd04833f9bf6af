"""The agent CLIs. All that is particular to one is in its folder here, and a new one needs nothing else.

    manifest.json   Its pin, command, dot folders, credential files and headers. `manifests.py` describes each field.
    adapter.py      How to start it, and how to read its output. The daemon uses this.
    in_box.py       What a run loads of the repository's set-up.
    by_hand.py      Its settings for when someone types its command in a box. This file is optional.

box-guest's commands import this package, so it loads nothing that is slow to import.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from box_guest.agents.adapter import Adapter

SHELL = "shell"
"""Stands in an agent's place when the task is a command."""


def module_of(agent: str, name: str) -> "Any":
    """Imports one of the files in an agent's folder."""
    return __import__(f"box_guest.agents.{agent.replace('-', '_')}.{name}", fromlist=[name])


def load_adapter(agent: str) -> "Adapter":
    module = __import__("box_guest.agents.shell", fromlist=[SHELL]) if agent == SHELL else module_of(agent, "adapter")
    adapter: Adapter = module.ADAPTER
    return adapter
