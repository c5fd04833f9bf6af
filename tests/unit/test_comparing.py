"""Comparing two attempts from their patches alone, against the real git."""

import random
import subprocess

import pytest

from hopd.doors.web.comparing import between, with_renames
from hopd.doors.web.patches import files_in, more_lines_of


@pytest.fixture
def commit(tmp_path):
    """Commits these files as the whole tree, and returns the patch from the first commit."""

    def git(*words):
        env = {"PATH": "/usr/bin:/bin", "GIT_CONFIG_GLOBAL": "/dev/null"}
        argv = ["git", "-c", "user.name=A", "-c", "user.email=a@example.org", *words]
        return subprocess.run(argv, cwd=tmp_path, env=env, check=True, capture_output=True).stdout

    trees = []

    def commit_files(files):
        for path in tmp_path.glob("[!.]*"):
            path.unlink()
        for name, content in files.items():
            (tmp_path / name).write_bytes(content.encode())
        git("add", "-A")
        trees.append(git("write-tree").strip())
        return files_in(git("diff-tree", "-r", "--no-renames", "--binary", trees[0], trees[-1]))

    git("init", "-q")
    return commit_files


def edited(draw, files):
    result = {}
    for name in "abcd":
        lines = files.get(name, "").splitlines()
        for _ in range(draw.choice([0, 0, 1, 4])):
            place = draw.randint(0, len(lines))
            lines[place : place + draw.randint(0, 2)] = [f"new {draw.randint(0, 5)}"] * draw.randint(0, 2)
        if lines and draw.random() > 0.15:
            result[name] = "\n".join(lines) + draw.choice(["\n", "\n", "\n", ""])
    return result


@pytest.mark.parametrize("seed", range(20))
def test_the_comparison_turns_one_attempts_files_into_the_others(commit, seed):
    draw = random.Random(seed)
    start = {name: "".join(f"line {number}\n" for number in range(draw.randint(1, 40))) for name in "abc"}
    first = edited(draw, start)
    second = edited(draw, draw.choice([start, first]))
    commit(start)
    files = between(commit(first), commit(second))
    assert [file.path for file in files] == [name for name in "abcd" if first.get(name) != second.get(name)]
    for number, file in enumerate(files):
        old, new = first.get(file.path, "").splitlines(), second.get(file.path, "").splitlines()
        lines = [line for line in more_lines_of(files, number, "", 0).lines if line.number]
        assert all((old if line.kind == "removed" else new)[line.number - 1] == line.text[1:] for line in lines)
        removed, added = ({line.number for line in lines if line.kind == kind} for kind in ("removed", "added"))
        assert [text for place, text in enumerate(old, 1) if place not in removed] == [
            text for place, text in enumerate(new, 1) if place not in added
        ]
        assert file.fate == ("deleted file" if file.path not in second else "" if file.path in first else "new file")


def test_a_rename_is_one_file_with_only_its_changed_lines(commit):
    text = "".join(f"line {number}\n" for number in range(20))
    commit({"same": "a\nb\n", "edited": text, "picture": "\0png", "gone": "other\n"})
    files = with_renames(
        commit({"moved": "a\nb\n", "new": text.replace("line 7", "seven"), "pic": "\0png", "z": "z\n"})
    )
    assert {file.path: file.note for file in files} == {
        "gone": "deleted file",
        "moved": "renamed from same",
        "new": "renamed from edited",
        "pic": "renamed from picture, binary",
        "z": "new file",
    }
    changed = more_lines_of(files, 2, "new", 0)
    assert [line.text for line in changed.lines if line.kind in ("added", "removed")] == ["-line 7", "+seven"]
