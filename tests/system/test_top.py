"""`top` and the progress of long waits, through the real ssh in a real terminal emulator."""

import pytest

from tests.bench.records import multiply
from tests.support import project
from tests.support.daemon import finished
from tests.support.model_api import bash, say
from tests.support.receipts import delegated, settled
from tests.support.tmux import terminal
from tests.support.waiting import eventually

MODES = "#{alternate_on} #{cursor_flag} #{wrap_flag} #{keypad_cursor_flag} #{mouse_any_flag}"
MOVES_THE_CURSOR = r"\033[2J\033[1;1Htaken over\033]0;title\007\r\233H"


@pytest.fixture
def screen():
    with terminal() as emulator:
        yield emulator


def start(screen, person, command):
    screen.run(person.argv("cli", command, options=["-t"]))


def test_the_fleet_is_watched_and_acted_on(screen, newcomer, api):
    newcomer.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
    delegated(newcomer, "--name good -", stdin="echo the work > made; echo all is well")
    delegated(newcomer, "--name bad -", stdin=f"printf '{MOVES_THE_CURSOR}\\nKeyError: port\\n'; exit 1")
    script = api.script(bash("touch begun; until [ -e go ]; do sleep 0.1; done"), bash("sleep 999"), say("Done"))
    newcomer.cli("delegate --agent --name busy", script).ok()
    with newcomer.start("asker", "box-guest ask 'Which port?' --options 80,443") as asker:
        newcomer.await_ask("Which port?")
        start(screen, newcomer, "top")
        shown = screen.see("> asker", "Bash touch begun", "$0.00", "KeyError: port", "all is well")
        titles = ["Needs you (1)", "Still at work (1)", "Ready (1)", "Failed (1)"]
        assert [line for line in shown.splitlines() if line in titles] == titles
        screen.press("a")
        screen.see("2) 443", "Your answer:")
        screen.enter("8080")
        screen.see("Your answer: 8080", "is not one of the options")
        screen.press("C-u")
        screen.enter("2")
        assert finished(asker).ok() == "443\n"
    screen.see("Answered asker", "0 need you")
    screen.press("g", "s")
    screen.see("Say to busy:")
    screen.enter("use tabs, Müller")
    screen.see("Sent to busy")
    newcomer.ssh("busy", "touch go").ok()
    screen.see("Bash sleep 999")
    assert "use tabs, Müller" in script.requests[-1].text
    screen.press("d")
    screen.see("the diff of busy", "b/begun")
    screen.press("q", "j", "d")
    screen.see("the diff of good", "+the work")
    screen.press("q", "j", "l")
    assert screen.see("the log of bad", "taken over", "KeyError: port").startswith(" hopd")
    screen.press("q", "g", "x")
    screen.see("Stop busy?")
    screen.enter("y")
    screen.see("Stopped busy", "Stopped (1)")
    assert settled(newcomer, "busy")[0]["status"] == "cancelled"
    assert screen.tmux("display", "-p", "#{pane_title}").strip() != "title"


@pytest.mark.parametrize("key", ["q", "C-c"])
def test_it_follows_a_resize_and_leaves_the_terminal_as_it_was(screen, newcomer, alice, key):
    alice.cli(f"delegate --name others-{key.lower()} --label team=a true").ok()
    delegated(newcomer, "--name wordy --label team=a echo $(seq 40) the-end")
    delegated(newcomer, "--name other true")
    screen.enter("echo written before")
    modes = screen.tmux("display", "-p", MODES)
    start(screen, newcomer, "top --label team=a")
    shown = screen.see("> wordy", "q quit")
    assert "the-end" not in shown and "other" not in shown and "written before" not in shown
    screen.tmux("resize-window", "-x", 200, "-y", 10)
    assert "q quit" in screen.see("the-end").splitlines()[9]
    screen.press(key)
    screen.see("written before", f"it exited {0 if key == 'q' else 130}")
    assert screen.tmux("display", "-p", MODES) == modes


def test_the_terminal_is_restored_when_the_daemon_restarts(screen, own_daemon):
    daemon = own_daemon()
    person = daemon.start("quickstart").operator()
    screen.enter("echo written before")
    modes = screen.tmux("display", "-p", MODES)
    start(screen, person, "top")
    screen.see("q quit")
    daemon.restart_in_place()
    screen.see("written before", "hopd is stopping", "it exited 255")
    assert screen.tmux("display", "-p", MODES) == modes


def test_with_a_thousand_boxes_only_what_changed_is_drawn(screen, newcomer, daemon):
    multiply(daemon, delegated(newcomer, "--name first echo a result of some length")["id"], range(999))
    start(screen, newcomer, "top")
    whole = screen.see("Ready (1,000)", "q quit")
    sent = screen.record()
    newcomer.cli("new extra").ok()
    screen.press("j")
    eventually(lambda: screen.screen.splitlines()[3].startswith(">"), "the choice move")
    newcomer.cli("rm --purge", screen.screen.splitlines()[-4].split()[0]).ok()
    screen.see("Ready (999)")
    assert 0 < eventually(lambda: sent.stat().st_size, "the recording") < len(whole)


def test_top_needs_a_terminal(newcomer):
    newcomer.cli("top").refused(2, "needs a terminal", "ssh -t")


def test_wait_and_merge_say_what_they_are_doing(screen, newcomer):
    project.make_origin(newcomer)
    check = "'echo testing it; until [ -e /wrk/go ]; do sleep 0.1; done'"
    newcomer.cli(f"delegate --name job --repo {project.ORIGIN} --check {check} -- touch work").ok()
    for command, name in (("wait job", "job"), ("merge job --name both", "both")):
        newcomer.ssh("keeper", "rm -f /wrk/go").ok()
        screen.enter("clear")
        start(screen, newcomer, command)
        screen.see(f"{name}: checking: testing it")
        newcomer.ssh("keeper", "touch /wrk/go").ok()
        assert "checking:" not in screen.see("it exited 0", "done")
