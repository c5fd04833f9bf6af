"""One adapter for each agent CLI. A recipe names its adapter, whose module has that name."""

from importlib import import_module

from box_guest.agents.adapter import Adapter


def load_adapter(name: str) -> Adapter:
    adapter: Adapter = import_module(f"box_guest.agents.{name.replace('-', '_')}").ADAPTER
    return adapter
