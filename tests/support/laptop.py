"""The owner's own machine: a folder, git, and their way in to the daemon."""

import os

from tests.support.daemon import run

_SETTINGS = """[user]
name = Owner
email = owner@laptop.test
[init]
defaultBranch = main
[protocol "file"]
allow = always
"""


class Laptop:
    def __init__(self, folder, person, **env):
        self.folder = folder / "app"
        self.folder.mkdir(parents=True)
        (folder / ".gitconfig").write_text(_SETTINGS)
        ssh = f"ssh -F {person.config}"
        self.env = {"PATH": os.environ["PATH"], "HOME": str(folder), "GIT_SSH_COMMAND": ssh, **env}
        self.shell("git lfs install --skip-repo").ok()

    def shell(self, script):
        return run("bash", "-ec", script, cwd=self.folder, env=self.env)
