"""What was typed is what runs: a line is read as it was meant, or refused, or said to be read otherwise."""

import pytest

from tests.support.receipts import delegated, settled


@pytest.mark.parametrize(
    ("line", "phrase"),
    [
        ("delegate --frobnicate --egress none -- echo hi", "no option --frobnicate"),
        ("delegate —agent fix it", "write --agent"),
        ("delegate \u2013egress=none echo hi", "write --egress"),
        ("delegate -agent fix it", "did you mean --agent?"),
        ("delegate --agnet fix it", "did you mean --agent?"),
        ("delegate --ttl 1h make", "no option --ttl"),
        ("delegate --agent -m opus fix it", "no option -m"),
        ("session start box --keep hi", "no option --keep"),
        ("delegate --check -- echo hi", "--check has no command"),
        ("delegate --check --agent -- fix it", "put --agent before --check"),
        ("delegate --check true --timeout 2 -- echo", "put --timeout before --check"),
        ("delegate --check make test --push -- echo", "quote the check twice"),
        ("delegate --each --check make test --batch-cost 20", "put --batch-cost before --check"),
        ("continue job --check make test --model opus -- go on", "put --model before --check"),
        ("retry job --check make test --timeout 5", "put --timeout before --check"),
        ("delegate --check '' -- echo hi", "--check has no command"),
        ("delegate --check= echo hi", "--check has no command"),
        ("delegate --fork -- echo hi", "--fork needs a value"),
        ("delegate --egress --agent fix it", "--egress needs a value"),
        ("delegate --max-cost fix it", "not an amount"),
        ("delegate --max-cost 1,5 true", "not an amount"),
        ("delegate --trust-repo true", "add --agent"),
        ("delegate --agent --tools Bahs fix it", "did you mean Bash?"),
        ("delegate --agent --tools Bash Read the file", "join the tools with commas"),
        ("new box --delete-after 6M", "months or minutes"),
        ("new box --ttl 6M", "months or minutes"),
        ("new box --delete-after 6months", "number of days"),
    ],
)
def test_what_cannot_be_meant_is_refused(me, line, phrase):
    me.cli(line).refused(2, phrase)
    assert me.json("ps") == []


@pytest.mark.parametrize(
    ("words", "task", "check", "phrases"),
    [
        ("echo the tests --agent", "echo the tests --agent", None, ["--agent is read as part of the text", "before"]),
        ("--check true -- -v -- echo", "-v -- echo", "true", ["after the first --", "twice"]),
        ("--timeout 2 hours fix it", "hours fix it", None, ["as 2 seconds", "write --timeout 2h"]),
        ("--setup true install echo", "install echo", None, ["--setup is `true` alone", "twice"]),
        ("--max-cost 5 dollars fix it", "dollars fix it", None, ["'dollars' as part of the text"]),
    ],
)
def test_what_has_two_readings_says_which_was_taken(me, words, task, check, phrases):
    result = me.cli("delegate --name job", words)
    assert result.ok() == "job\n" and all(phrase in result.err for phrase in phrases), result.err
    me.cli("wait job")
    assert me.box("job")["task"] == task and (me.json("show job")["run"]["check"] or {}).get("command") == check


@pytest.mark.parametrize(
    ("words", "task"),
    [
        ("-- --frobnicate --agent", "--frobnicate --agent"),
        ("'echo --agent'", "echo --agent"),
        ("echo -n --jobs 4", "echo -n --jobs 4"),
        ("--agent - fix the list", "- fix the list"),
        ("--agent — fix it", "— fix it"),
        ("--agent -1 is returned", "-1 is returned"),
        ("--setup true --then='echo a' -- true", "true"),
        ("--check 'true --timeout 2' --keep -- true", "true"),
        ("-w team --label a=b --label=c=d true", "true"),
    ],
)
def test_the_forms_that_the_docs_offer_are_read_without_a_word(me, words, task):
    result = me.cli("delegate --name job", words)
    assert (result.ok(), result.err, me.box("job")["task"]) == ("job\n", "", task)


def test_an_answer_may_begin_like_an_option(me):
    with me.start("box", "box-guest ask Flags") as asker:
        me.cli("answer", me.await_ask("Flags")["id"], "--force -h").ok()
        assert asker.result().ok() == "--force -h\n"


def test_a_command_that_ends_in_text_has_help(me):
    assert "--trust-repo" in me.cli("delegate --help").ok() and "--tools" in me.cli("session start -h").ok()


@pytest.mark.parametrize("command", ["delegate --name box", "session start box"])
@pytest.mark.parametrize(
    "tools", ["--tools Bash(git *),Read", "--tools='Bash(git *),Read'", "--tools Bash(git *), Read"]
)
def test_tools_and_trust_reach_the_agent(me, daemon, command, tools):
    if "session" in command:
        me.ssh("box:claude", "true").ok()
    me.cli(command, "--agent" * ("delegate" in command), tools, "--trust-repo say hi").ok()
    assert settled(me, "box")[0]["result"] == "hi"
    (launch,) = daemon.host.launches
    assert "--allowedTools=Bash(git *),Read" in launch["argv"] and '"trust_repo": true' in launch["files"]["plan.json"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("new other --delete-after 30", "other will be removed in 30 seconds"),
        ("new other --ttl 10min --delete-after 1w", "suspended in 10 minutes and will be removed in 7 days"),
        ("extend box --delete-after 1H30M", "removed in 1 hour 30 minutes"),
        ("extend box --ttl '2 hours'", "suspended in 2 hours"),
        ("extend box --delete-after Never", "box is kept until rm"),
        ("extend box --ttl never", "suspended only when idle"),
        ("delegate --timeout 1.5h true", "stopped in 1 hour 30 minutes"),
    ],
)
def test_every_deadline_is_confirmed_in_words(me, line, words):
    me.cli("new box --ttl 1d --delete-after 1d").ok()
    result = me.cli(line)
    assert words in result.ok() + result.err
    assert all(
        me.json("show box")[field] is None
        for field, given in (("delete_at", "Never"), ("suspend_at", "never"))
        if given in line
    )


@pytest.mark.parametrize("amount", ["'$5'", "5USD", "5.00", "5$"])
def test_a_budget_is_read_as_people_write_money(me, amount):
    assert delegated(me, "--max-cost", amount, "true")["max_cost"] == 5


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_script_from_windows_runs_as_any_other(me, daemon, encoding):
    delegated(me, "-", stdin="touch made\r\ntrue\r\n".encode(encoding))
    assert daemon.host.tasks_run == ["touch made\ntrue\n"]


@pytest.mark.parametrize(
    "pasted",
    [
        "export ANTHROPIC_API_KEY=sk-ant-api03-key\n",
        'ANTHROPIC_API_KEY="sk-ant-api03-key"\r\n',
        "$env:ANTHROPIC_API_KEY = 'sk-ant-api03-key'",
        "Bearer sk-ant-api03-key",
        "x-api-key: sk-ant-\n  api03-key",
        "Authorization: bearer sk-ant-api03-key",
    ],
)
def test_a_credential_is_taken_out_of_what_was_pasted(me, daemon, pasted):
    result = me.cli("secret set ANTHROPIC_API_KEY", stdin=pasted)
    me.ssh("box", "model").ok()
    assert result.err == "" and daemon.model_requests[0].headers["x-api-key"] == "sk-ant-api03-key"


@pytest.mark.parametrize(
    ("pasted", "phrase"), [("export OPENAI_API_KEY=sk-x", "another variable"), ("$KEY", "just the token")]
)
def test_what_holds_no_such_credential_is_refused(me, pasted, phrase):
    me.cli("secret set ANTHROPIC_API_KEY", stdin=pasted).refused(2, phrase)


@pytest.mark.parametrize(
    ("pasted", "stored"), [("export GH=ghp_x\n", "ghp_x"), ("a=b", "a=b"), ("dG9rZW4=", "dG9rZW4=")]
)
def test_any_secret_loses_only_its_own_assignment(me, pasted, stored):
    me.set_secret("GH", pasted)
    assert me.ssh("box", "echo $GH").ok() == f"{stored}\n"


@pytest.mark.parametrize(
    ("name", "value", "phrases"),
    [
        ("ANTHROPIC_AUTH_TOKEN", "token", ["pays for no run", "CLAUDE_CODE_OAUTH_TOKEN", "ANTHROPIC_API_KEY"]),
        ("MY_KEY", "sk-ant-api03-x", ["enters your boxes"]),
        ("OPENAI_API_KEY", "sk-ant-oat01-x", ["looks like a value for CLAUDE_CODE_OAUTH_TOKEN"]),
        ("GH", "Bearer ghp_x", ["starts with Bearer"]),
    ],
)
def test_a_secret_that_looks_like_a_mistake_gets_a_warning(me, name, value, phrases):
    result = me.cli("secret set", name, stdin=value)
    assert result.ok() and all(phrase in result.err for phrase in phrases)


def test_version_and_ls(me):
    me.ssh("box", "true").ok()
    assert me.cli("version").ok() == f"hopd {me.json('version')['version']}\n" and me.json("ls") == me.json("ps")


def test_the_table_folds_old_archived_boxes_and_json_lists_them_all(me, monkeypatch):
    monkeypatch.setattr("hopd.doors.cli.text.boxes._ARCHIVED_SHOWN", 2)
    me.cli("new first").ok()
    for number in range(4):
        me.cli(f"delegate --name job{number} true").ok()
        me.cli(f"wait job{number}").ok()
    *rows, last = me.cli("ps").ok().splitlines()[1:]
    assert [it.split()[0] for it in rows] == ["first", "job2", "job3"] and last.startswith("and 2 older archived")
    assert len(me.json("ps")) == len(me.cli("ps --all").ok().splitlines()) - 1 == 5
