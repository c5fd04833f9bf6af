"""usage: box-guest by_hand COMMAND [WORD...]

Run when someone types the command of an agent that the image lacks. It gets that agent, and then becomes it.
"""

import _signal  # type: ignore[import-not-found]  # `signal` would import enum.
import os

from box_guest import interactive_agents
from box_guest.agents import packs
from box_guest.agents.manifests import AGENTS


def run(words: list[str]) -> int:
    agent = next(agent for agent in AGENTS.values() if agent.command == words[0])
    env = agent.env_by_hand | dict(os.environ)
    program = packs.install(agent, env)
    interactive_agents.set_up(env["HOME"])
    for number in (_signal.SIGPIPE, _signal.SIGXFSZ):  # Python ignores these, and the program would inherit that.
        _signal.signal(number, _signal.SIG_DFL)
    os.execve(program, words, env)
