"""usage: box-guest home [adapt-git]

Run by the daemon, in a new box. Lays the gzipped tar on stdin over the home folder. With adapt-git, it instead
takes out of the home's git settings those that cannot work in this box.
"""

import os
import shutil
import subprocess

from box_guest import interactive_agents
from box_guest.agents.claude_code.in_box import OWN_SETTINGS
from box_guest.programs import program_path


def run(words: list[str]) -> int:
    home = os.environ["HOME"]
    os.chdir(home)
    if words == ["adapt-git"]:
        from box_guest.commands.git_settings import adapt_to_the_box

        adapt_to_the_box(home)
        return 0
    status = subprocess.run([program_path("tar"), "-xzmf", "-"]).returncode
    if status != 0:
        return status
    interactive_agents.set_up(home)
    if os.path.isfile(".claude/settings.json"):
        os.makedirs(os.path.dirname(OWN_SETTINGS), exist_ok=True)
        shutil.copy(".claude/settings.json", OWN_SETTINGS)
    return 0
