"""Recording steps and going back to one, with the real git, on a folder of this machine."""

import os
import shutil

import pytest

from box_guest.protocol.step_records import decode, encode
from hopd.fleet.saves.timeline import patch_after
from tests.support.saving import Home, files_in

START = "echo a > a; mkdir d; echo b > d/b; echo '*.log' > .gitignore"
IN_A_REPOSITORY = f"git init -q; {START}; git add .; git commit -qm Start; echo inherited > untracked"
ON_FILES = [
    "true",
    "echo more >> a; printf '\\0\\1' > binary; echo odd > $'caf\\xe9 \"1\"\\n'",
    "true",
    "rm -r d; echo file > d; chmod +x a",
    "rm a; ln -s d a; echo 'diff --git a/x b/x' > tricky",
    "rm a d binary tricky; echo a > a; mkdir d; echo b > d/b",
]
WITH_GIT = [
    "git switch -qc topic; echo one > one; git add one; git commit -qm One",
    "echo forced > kept.log; git add -f kept.log; git commit -qm Forced; echo staged > two; git add two",
    "git commit -q --amend -m Amended; git switch -q --detach",
    "git reset -q --hard main",
]
HEAD = "git rev-parse HEAD --symbolic-full-name HEAD || true"


@pytest.mark.parametrize(("start", "scripts"), [(IN_A_REPOSITORY, ON_FILES + WITH_GIT), (START, ON_FILES)])
def test_each_step_can_be_gone_back_to_and_its_patch_applies(tmp_path, start, scripts):
    home = Home(tmp_path)
    home.shell(start).ok()
    home.begin()
    states = []
    for number, script in enumerate(scripts):
        home.shell(script).ok()
        in_git = files_in(home.app / ".git")
        home.guest(
            "note_step", "r1", stdin=f'{{"tool_input":{{"tool_use_id":"no"}},"tool_use_id":"call{number}"}}'
        ).ok()
        assert files_in(home.app / ".git") == in_git
        states.append((files_in(home.app), home.shell(HEAD).out))
    records = decode(home.ask("steps", run="r1").stdout.partition(b"\n")[2])
    line = home.ask("end", cwd=home.cwd, branch="hopd/job", conversation=[]).stdout.partition(b"\n")[0]
    assert [record.call for record in records] == [f"call{number}" for number in range(len(scripts))]

    def start_again():
        shutil.rmtree(home.app)
        shutil.copytree(home.original, home.app, symlinks=True)

    for count, (files, head) in enumerate(states, 1):
        start_again()
        home.shell("git apply --allow-empty", stdin=patch_after(records[:count])).ok()
        assert files_in(home.app) == {path: file for path, file in files.items() if not path.endswith(".log")}
        start_again()
        for _ in range(2):
            home.ask("go-back", line + b"\n0\n" + encode(records[:count]), cwd=home.cwd, label=str(count)).ok()
        assert (files_in(home.app), home.shell(HEAD).out) == (files, head), scripts[count - 1]


def test_a_step_past_the_limit_is_lost_and_those_before_it_are_not(tmp_path):
    home = Home(tmp_path)
    home.begin()
    for name, size in (("small", 1), ("large", 65 << 20)):
        (home.app / name).touch()
        os.truncate(home.app / name, size)
        home.guest("note_step", "r1", stdin=f'{{"tool_use_id":"{name}"}}').ok()
    records = decode(home.ask("steps", run="r1").stdout.partition(b"\n")[2])
    assert [(record.call, record.is_lost) for record in records] == [("small", False), ("large", True)]
