"""What a run of Codex leaves out. Codex itself ignores the set-up of a repository that it was not told to trust."""

import os


def prepare(_folder: str, _scratch: str, trust_repo: bool) -> tuple[list[str], list[str]]:
    """Returns the options to add to Codex's command line, and the repository's set-up files that it will ignore."""
    if trust_repo or os.getcwd() == os.environ["HOME"]:
        return [], []
    return [], [path for path in (".codex/config.toml", ".codex/hooks.json") if os.path.exists(path)]
