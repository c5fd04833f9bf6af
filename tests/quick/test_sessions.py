"""Sessions: their turns in order, their endings, and what `ps` says meanwhile."""

import json

import pytest

from tests.support.receipts import story


@pytest.fixture
def start(me):
    me.ssh("chat:claude", "true").ok()
    return lambda *words: me.cli("session start chat", *words).ok().strip()


def states(person):
    return [(it["state"], it["turns_waiting"]) for it in person.json("session ls")]


@pytest.mark.parametrize("restart", [None, "kill", "stop"])
def test_turns_are_taken_in_order_and_each_once(me, daemon, start, restart):
    session = start("sleep 5; say one")
    for text in ("say two", "say three"):
        me.cli("session send", session, text).ok()
    assert me.box("chat")["status"] == "working" and states(me) == [("active", 3)]
    if restart:
        getattr(daemon, restart)()
        daemon.start()
    assert me.json("wait chat")[0]["result"] == "three" and len(daemon.host.tasks_run) == 3
    page = me.json("session log", session)
    assert [text for kind, text in story(page) if kind == "result"] == ["one", "two", "three"]
    assert [event["seq"] for event in page["events"]] == list(range(page["next"]))


@pytest.mark.parametrize(
    ("reply", "question"),
    [
        ("Which one?", "Which one?"),
        ("**Go on?**", "**Go on?**"),
        ("Pick?\n- a\n2. b", "Pick?"),
        ("Why? Because.", None),
    ],
)
def test_a_reply_that_ends_in_a_question_needs_its_owner_until_the_session_stops(me, start, notices, reply, question):
    session = start(f"say '{reply}'")
    (box,) = me.json("wait chat")
    assert (box["status"], box["message"]) == (("needs-you", question) if question else ("done", ""))
    assert notices()[-1].startswith(f"chat needs you\n{question}" if question else "chat: done")
    me.cli("session stop", session).ok()
    assert (me.box("chat")["status"], me.box("chat")["message"]) == ("idle" if question else "done", "")


def test_an_old_sessions_question_does_not_come_back_with_a_new_session(me, start):
    me.cli("session stop", (start("say Which?"), me.cli("wait chat"))[0]).ok()
    start()
    assert me.box("chat")["status"] == "idle"


def test_session_stop_ends_the_turn_drops_the_rest_and_frees_the_box(me, daemon, start, newcomer):
    session = start("box-guest ask Endless")
    me.await_ask("Endless")
    me.cli("session send", session, "say never").ok()
    for command in (f"session log {session}", f"session send {session} hi", f"session stop {session}"):
        newcomer.cli(command).refused(3)
    me.cli("session start chat").refused(4, session)
    with me.start("cli", "session log --follow", session) as follower:
        me.cli("session stop", session).ok()
        assert "stopped on request" in follower.result().ok()
    assert (
        me.box("chat")["status"] == "cancelled" and states(me) == [("stopped", 0)] and len(daemon.host.tasks_run) == 1
    )
    me.cli("session send", session, "more").refused(4, "has stopped")
    assert me.json("asks") == [] and start() != session


@pytest.mark.parametrize(
    ("waiting", "words"), [(0, ""), (1, "1 turn waiting; to drop it"), (2, "2 turns waiting; to drop them")]
)
def test_stop_says_that_waiting_turns_go_on_and_how_to_drop_them(me, start, waiting, words):
    session = start("box-guest ask Endless")
    me.await_ask("Endless")
    for _ in range(waiting):
        me.cli("session send", session, "sleep 60").ok()
    stopped = me.cli("stop chat --json")
    assert stopped.err == (words and f"hopd: the session goes on, with {words}: session stop {session}\n")
    assert json.loads(stopped.ok()).get("turns_waiting", 0) == waiting
    assert me.box("chat")["status"] == ("working" if waiting else "cancelled")


def test_a_folder_that_is_not_there_makes_no_session(me, start):
    me.cli("session start chat --cwd nosuch hi").refused(1, "nosuch: No such file")
    assert states(me) == [] and me.box("chat")["status"] == "idle"
    me.ssh("chat", "touch app").ok()
    start("--cwd app hi")
    assert me.json("wait chat")[0]["run"]["cwd"] == "app"


@pytest.mark.daemon(memory_gb=2)
def test_a_bad_folder_that_could_not_be_checked_at_first_ends_its_session(me, start):
    me.cli("new hog --always-on").ok()
    start("--cwd nosuch hi")
    me.cli("rm hog").ok()
    assert me.cli("wait chat").status == 1 and "nosuch" in me.box("chat")["message"] and states(me) == [("failed", 0)]
    start()


@pytest.mark.daemon(memory_gb=2)
def test_a_turn_waits_for_room_and_can_be_dropped_meanwhile(me, daemon, start):
    me.cli("new hog --always-on").ok()
    session = start("say never")
    daemon.sleep(20)
    assert (me.box("chat")["state"], me.box("chat")["status"]) == ("suspended", "working")
    me.cli("stop chat").ok()
    assert states(me) == [("active", 0)]
    me.cli("session send", session, "say never again").ok()
    me.cli("session stop", session).ok()
    start("say at last")
    me.cli("rm hog").ok()
    assert me.json("wait chat")[0]["result"] == "at last" and daemon.host.tasks_run == ["say at last"]


def test_a_turn_that_cannot_start_fails_alone_and_continue_goes_on(me, start):
    session = start("say one")
    me.cli("wait chat").ok()
    me.cli("secret rm ANTHROPIC_API_KEY").ok()
    me.cli("session send", session, "say two").ok()
    assert me.cli("wait chat").status == 1 and "no agent credential" in me.box("chat")["message"]
    assert story(me.json("session log", session))[-1][0] == "hopd_error" and states(me) == [("active", 0)]
    me.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
    me.cli("continue chat say three").ok()
    assert me.json("wait chat")[0]["result"] == "three"


def test_a_lost_conversation_ends_the_session(me, start):
    session = start("rm .conversation")
    for text in ("lost", "also lost"):
        me.cli("session send", session, text).ok()
    assert me.cli("wait chat").status == 1 and states(me) == [("failed", 0)]
    me.cli("session send", session, "again").refused(4, "No conversation found")


def test_a_turn_that_is_cut_short_does_not_end_the_session(me, start):
    me.cli("session send", start("sudo poweroff"), "say back").ok()
    assert me.json("wait chat")[0]["result"] == "back" and states(me) == [("active", 0)]


def test_a_rate_limit_holds_the_waiting_turns_across_a_restart_until_continue(me, daemon, start):
    me.cli("session send", start("sleep 1; limit"), "say second").ok()
    assert me.cli("wait chat").status == 1
    daemon.kill()
    daemon.start().sleep(60)
    assert me.box("chat")["status"] == "rate-limited" and states(me) == [("active", 1)]
    me.cli("continue chat").ok()
    me.cli("wait chat").ok()
    assert daemon.host.tasks_run[1:] == ["say second", "Continue from where you stopped."]


def test_a_turn_wakes_its_box(me, start):
    session = start()
    me.cli("suspend chat").ok()
    me.cli("session send", session, "say awake").ok()
    assert me.json("wait chat")[0]["result"] == "awake"


def test_removing_the_box_ends_the_session_and_its_followers(me, start):
    session = start("sleep 600")
    with me.start("cli", "session log --follow", session) as follower:
        me.await_box("chat", log=True)
        me.cli("rm chat").ok()
        follower.result().refused(3, "no session")
    assert states(me) == []


def test_turns_are_bounded(me, daemon, start):
    session = start("sleep 600")
    for text, phrase in ((" ", "1 character to 1 MiB"), ("x" * (2**20 + 1), "TEXT is over 1 MiB")):
        me.cli("session send", session, "-", stdin=text).refused(2, phrase)
    for _ in range(99):
        daemon.run(daemon.fleet.sessions.send(me.principal, session, "more"))
    me.cli("session send", session, "more").refused(4, "100 turns")


def test_a_session_needs_an_agent_and_a_credential(alice):
    for login, phrase in (("plain", "has no agent"), ("chat:claude", "no agent credential")):
        alice.ssh(login, "true").ok()
        alice.cli("session start", login.partition(":")[0]).refused(4, phrase)
