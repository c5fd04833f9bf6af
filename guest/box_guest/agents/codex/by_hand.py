"""Configures `codex` for use by hand in a box: it skips its first-run questions and uses the gateway."""

import json
import os

from box_guest.protocol import GATEWAY_PORT

_DEFAULTS = "/etc/codex/config.toml"


def set_up(home: str) -> None:
    """Writes Codex's system-wide defaults, which the user's own ~/.codex/config.toml overrides."""
    if os.geteuid() == 0 and not os.path.exists(_DEFAULTS):
        os.makedirs(os.path.dirname(_DEFAULTS), exist_ok=True)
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
        with open(_DEFAULTS, "w") as file:
            file.writelines(f"{key} = {json.dumps(value)}\n" for key, value in settings.items())
