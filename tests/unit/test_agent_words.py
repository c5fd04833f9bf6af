"""From the line that ssh delivers, through a real shell, to what `box-guest agent` understands."""

import subprocess

import pytest

from box_guest.agents.claude_code.instructions import read_outer_imports
from box_guest.protocol import run_options
from box_guest.protocol.failure import CommandError
from hopd.doors.ssh.bare_words import protect_task


def understand(words):
    command = protect_task(f"box-guest agent {words}").command
    script = f"box-guest() {{ shift; printf '%s\\0' \"$@\"; }}; {command}"
    argv = subprocess.check_output(["bash", "-c", script], env={"HOME": "/home/dev"}, text=True).split("\0")[:-1]
    parsed = run_options.parse(argv, run_options.AGENT_OPTIONS)
    return " ".join(argv[parsed.start : parsed.end]), parsed.options


@pytest.mark.parametrize(
    "task",
    [
        "don't touch foo()",
        "a > b; c | d && $(e) `f` $G *",
        "two  spaces\nand a second line",
        "- fix the first item",
        "-v is broken",
        "--verbose is broken in cli.py",
        "/clear the cache",
        "fix the output of mytool --help",
        "'tis Bob's",
        '"api.py" is broken; fix it',
        'unbalanced " quote',
        "C:\\Users\\me is a path",
        "explain what --model does in this program and why",
    ],
)
def test_bare_words_reach_the_agent_and_no_shell(task):
    assert understand(task) == (task, {})
    assert understand(f"--model opus {task} --stream-json") == (task, {"--model": "opus", "--stream-json": ""})


@pytest.mark.parametrize(
    "words",
    [
        '"fix it" > out',
        "'it'\"'\"'s' --out x; cat x",
        "- < task.txt",
        "-",
        '"$(cat "a b")"',
        "$'a\\nb'",
        "fix\\ it 2>&1",
    ],
)
def test_a_quoted_task_leaves_the_line_to_the_shell(words):
    assert protect_task(f"box-guest agent --model opus {words}").command == f"box-guest agent --model opus {words}"


def test_other_commands_are_not_touched():
    assert protect_task("box-guest agents don't") is protect_task("cd app && box-guest agent x") is None


@pytest.mark.parametrize(
    ("words", "task", "given"),
    [
        ("--tools Bash,Read Read the file", "Read the file", {"--tools": "Bash,Read"}),
        ("--tools Bash, Edit, Read fix it", "fix it", {"--tools": "Bash,Edit,Read"}),
        ("--tools 'Bash Edit' fix it", "fix it", {"--tools": "Bash,Edit"}),
        ("--tools Bash Edit -- fix it", "fix it", {"--tools": "Bash,Edit"}),
        ("--tools Bash Edit 'fix it'", "fix it", {"--tools": "Bash,Edit"}),
        ("fix it --tools Bash Edit Write", "fix it", {"--tools": "Bash,Edit,Write"}),
        ("--tools Bash(git *),Edit fix it", "fix it", {"--tools": "Bash(git *),Edit"}),
        ("--tools=Read fix it", "fix it", {"--tools": "Read"}),
        ("--tools '' think", "think", {"--tools": ""}),
        ("--out $HOME/x --model opus[1m] go", "go", {"--out": "/home/dev/x", "--model": "opus[1m]"}),
        ("-- --model is the flag --effort low", "--model is the flag --effort low", {}),
    ],
)
def test_options_are_understood(words, task, given):
    assert understand(words) == (task, given)


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        ("--tools Bash Edit fix it", "cannot tell"),
        ("--tools fix the bug", "no tool 'fix'"),
        ("--tools Bash,Edti fix it", "did you mean Edit?"),
        ("fix it --tools Bash Edit Write Read Grpe", "cannot tell"),
        ("fix it --efort low", "did you mean --effort?"),
        ("fix it --tools Bash Edti", "cannot tell"),
        ("--bogus", "the options are"),
        ("fix it --model", "needs a value"),
        ("--model opus", "empty"),
    ],
)
def test_what_could_be_misread_is_refused(words, phrase):
    with pytest.raises(CommandError) as refusal:
        understand(words)
    assert phrase in str(refusal.value)


def test_notes_come_from_the_repository_and_no_further(tmp_path):
    (tmp_path / "private").write_text("not for the model")
    (tmp_path / "repo/src").mkdir(parents=True)
    (tmp_path / "repo/CLAUDE.md").write_text("outer @AGENTS.md @../private @CLAUDE.md")
    (tmp_path / "repo/AGENTS.md").write_text("imported")
    (tmp_path / "repo/src/CLAUDE.md").write_text("inner")
    notes = read_outer_imports(str(tmp_path / "repo/src"))
    assert notes == f"\n\nContents of {tmp_path}/repo/AGENTS.md:\n\nimported"
    assert read_outer_imports(str(tmp_path / "repo")) == ""
