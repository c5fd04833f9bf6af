"""Acting on the forge of a daemon in memory."""

from hopd.forges.text import unmarked
from tests.support.fakes.folder import ORIGIN, commit_of
from tests.support.forges.world import TOKEN

ON_THE_FORGE = f"--agent --repo {ORIGIN}"
LONG_ENOUGH = 290
"""The seconds in which any news has been read, and a short follow-up has ended."""


def store_the_token(person):
    person.cli("forge set github.com", stdin=TOKEN).ok()


def replies_on(stage, number=1):
    return [unmarked(remark.body) for remark in stage.items[number].comments if remark.body.startswith("<!-- hopd")]


def push_as_a_reviewer(host, branch, **files):
    """Adds a commit with these files to the branch."""
    earlier = host.commits.get(host.origin.branches.get(branch), {})
    return host.origin.push(branch, commit_of(host, earlier | files))


def prompts_of(person, name):
    return [attempt["prompt"] for attempt in person.json("show", name)["attempts"]]
