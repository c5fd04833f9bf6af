"""Notices as each kind of webhook takes them, and the daily digest."""

import json

import pytest

from tests.support.receipts import delegated

WORDS = "@everyone <!channel> <http://evil.test|tap> ``` *bold*"


def posted(me, daemon, target):
    me.cli("notify set", target).ok()
    with me.start("asker", f"box-guest ask '{WORDS}'"):
        return json.loads(daemon.eventually(lambda: daemon.webhooks.posts, "a notice be posted")[0])


def test_slack_gets_a_boxs_words_only_as_plain_text(me, daemon):
    post = posted(me, daemon, "https://hooks.slack.com/services/T/B/x")
    assert [it["text"]["type"] for it in post["blocks"] if it["text"]["text"] == WORDS] == ["plain_text"]
    assert json.dumps(post).count("everyone") == 1


def test_discord_gets_them_in_a_code_block_that_they_cannot_end(me, daemon):
    post = posted(me, daemon, "https://discord.com/api/webhooks/1/x")
    _, inside, _ = post["content"].split("```")
    assert inside.replace("\u200b", "").strip() == WORDS and post["allowed_mentions"] == {"parse": []}


def test_plain_json_has_the_words_and_the_link(me, daemon):
    post = posted(me, daemon, "https://hooks.example/x --format json")
    assert (post["text"], post["urgent"], post["url"]) == (WORDS, True, f"http://hopd.test/asks/{post['ask_id']}")


@pytest.mark.parametrize("restart", [False, True])
def test_with_a_digest_endings_wait_for_it_and_an_empty_day_has_none(me, daemon, restart, monkeypatch):
    # Otherwise two days would be half a million polls.
    monkeypatch.setattr("hopd.fleet.guards.memory_guard._POLL_INTERVAL", 600)
    monkeypatch.setattr("hopd.store.database._OUTSIDE_WRITE_INTERVAL", 600)
    me.cli("notify set https://ntfy.example/topic --digest 07:30 --tz UTC").ok()
    delegated(me, "--name good true")
    delegated(me, "--name bad false")
    daemon.sleep(30)
    assert daemon.webhooks.posts == []
    if restart:
        daemon.stop()
    daemon.sleep(24 * 3600)
    if restart:
        daemon.start()
    daemon.sleep(24 * 3600)
    (post,) = daemon.webhooks.posts
    assert "Failed (1)\n  bad: the command exited with status 1\nReady (1)\n  good" in post


def test_a_digests_time_is_checked(me):
    me.cli("notify set https://ntfy.example/topic --digest 25:00").refused(2, "--digest")
    me.cli("notify set https://ntfy.example/topic --tz UTC").refused(2, "add --digest")
