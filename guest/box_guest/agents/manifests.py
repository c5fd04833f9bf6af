"""Reads each agent's manifest.json."""

import json
import os

_HERE = os.path.dirname(__file__)
DEFAULT_AGENT = "claude-code"


class Manifest:
    def __init__(self, folder: str) -> None:
        with open(f"{_HERE}/{folder}/manifest.json", "rb") as file:
            fields = json.load(file)
        self.name = folder.replace("_", "-")
        self.package: str = fields["package"]
        """The npm package that has the agent's program, which is unpacked as it is."""
        self.version: str = fields["version"]
        self.integrity: str = fields["integrity"]
        self.program: str = fields["program"]
        """The program's path in that package."""
        self.is_static: bool = fields.get("is_static", False)
        """Whether the program needs no loader and no library."""
        self.helpers: dict[str, str] = fields.get("helpers", {})
        """The commands that the agent would download if it lacked them, each with its conda-forge package."""
        self.apis: list[str] = fields["apis"]
        """The kinds of endpoint that it can use, in the order in which it prefers them."""
        self.dot_folders: list[str] = fields["dot_folders"]
        """What it writes in the home by itself. That is never a task's work."""
        self.git_files: list[str] = fields.get("git_files", [])
        """What it writes in a repository's .git by itself."""
        self.credential_files: dict[str, str] = fields["credential_files"]
        """The files in which it keeps a login, each with the secret to set instead. `home set` refuses those."""
        self.passed_headers: list[str] = fields["passed_headers"]
        """Patterns for the headers of its requests that the gateway passes on, besides those that all clients send."""
        self.dropped_headers: dict[str, str] = fields.get("dropped_headers", {})
        """The headers of its own that the gateway drops, each with the reason."""
        self.env_by_hand: dict[str, str] = fields.get("env_by_hand", {})
        """The variables that it is given when someone types its command in a box."""
        self.has_settings_by_hand = os.path.exists(f"{_HERE}/{folder}/by_hand.py")

    @property
    def command(self) -> str:
        return os.path.basename(self.program)

    @property
    def pack(self) -> str:
        """The name of the archive from which a box gets the agent, if its image lacks it."""
        return f"{self.name}-{self.version}"


_FOLDERS = [folder for folder in sorted(os.listdir(_HERE)) if os.path.exists(f"{_HERE}/{folder}/manifest.json")]
AGENTS = {manifest.name: manifest for manifest in map(Manifest, _FOLDERS)}
