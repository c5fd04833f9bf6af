"""usage: box-guest home

Run by the daemon, in a new box. Lays the gzipped tar on stdin over the home folder.
"""

import os
import shutil
import subprocess

from box_guest.commands.claude_code_setup import OWN_SETTINGS
from box_guest.interactive_agents import set_up_claude
from box_guest.programs import program_path


def run(_: list[str]) -> int:
    home = os.environ["HOME"]
    os.chdir(home)
    status = subprocess.run([program_path("tar"), "-xzmf", "-"]).returncode
    if status != 0:
        return status
    set_up_claude(home)
    if os.path.isfile(".claude/settings.json"):
        os.makedirs(os.path.dirname(OWN_SETTINGS), exist_ok=True)
        shutil.copy(".claude/settings.json", OWN_SETTINGS)
    return 0
