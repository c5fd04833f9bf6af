"""The files of `home set`."""

import gzip
import tarfile

import pytest

from tests.support.archives import link_to, tar_of
from tests.support.receipts import delegated

LONG_KEY = "sk-ant-api03-" + "x" * 90


def test_new_boxes_get_the_accounts_files_and_over_them_their_workspaces(me, daemon):
    me.ssh("old", "true").ok()
    me.cli("home set", stdin=tar_of({"./a": "account's private", "b": "account", "._a": "litter"})).ok()
    me.cli("home set -w team", stdin=tar_of({"b": "team"}, "w:xz")).ok()
    assert [(it["workspace"], it["files"]) for it in me.json("home ls")] == [(None, ["a", "b"]), ("team", ["b"])]
    assert me.ssh("new", "cat b").ok() == "account" and me.ssh("new2.team", "cat a b").ok() == "account's privateteam"
    assert me.ssh("old", "test -e a").status == 1 and b"account's private" not in daemon.stored_bytes()
    box = delegated(me, "-w team cat b")
    assert (box["result"], box["run"]["files"]) == ("team", [])
    me.cli("home rm -w team").ok()
    assert me.ssh("new3.team", "cat b").ok() == "account"
    me.cli("home rm -w team").refused(3, "no home files")


def test_a_copy_keeps_its_originals_changes(me):
    me.cli("home set", stdin=tar_of({"a": "laid"})).ok()
    me.ssh("box", "echo changed > a").ok()
    me.cli("fork box copy").ok()
    assert me.ssh("copy", "cat a").ok() == "changed\n" and delegated(me, "--fork box cat a")["result"] == "changed"


def test_another_user_gets_none_of_it(me, newcomer):
    me.cli("home set", stdin=tar_of({"a": "mine"})).ok()
    assert newcomer.json("home ls") == [] and newcomer.ssh("box", "test -e a").status == 1


@pytest.mark.parametrize(
    "files",
    [
        {".claude/.credentials.json": "{}"},
        {"./.claude/../.codex//auth.json": "{}"},
        {".credentials.json": "{}"},
        {".claude/.credentials.json": link_to("../other"), "other": "{}"},
        {".claude.json": {"primaryApiKey": "short"}},
        {".claude/settings.json": '{"env": {"ANTHROPIC_AUTH_TOKEN": "t"}}'.encode("utf-16")},
        {".bashrc": f"export ANTHROPIC_API_KEY={LONG_KEY}"},
        {".bashrc": "export KEY=sk-ant-made-up"},
    ],
)
def test_an_agents_credential_is_refused_and_what_was_set_stays(me, files):
    me.cli("home set", stdin=tar_of({"a": "sk-ant-api03-xxxx is only an example"})).ok()
    result = me.cli("home set", stdin=tar_of(files))
    result.refused(4, "credential", "secret set")
    assert "sk-ant" not in result.err and me.json("home ls")[0]["files"] == ["a"]


def huge_header():
    header = tarfile.TarInfo("name")
    header.type, header.size = tarfile.GNUTYPE_LONGNAME, 1 << 30
    return gzip.compress(header.tobuf()) + gzip.compress(bytes(1 << 24)) * 64


@pytest.mark.parametrize(
    ("make", "phrase"),
    [
        (lambda: b"", "not a whole tar"),
        (lambda: b"PK\x03\x04" + bytes(range(256)) * 9, "not a whole tar"),
        (lambda: tar_of({"a": "x" * 5000})[:2000], "not a whole tar"),
        (lambda: tar_of({"a": "x", "b": "y"})[:1024], "not a whole tar"),
        (lambda: tar_of({}), "no files"),
        (lambda: tar_of({"../a": ""}), "below the home"),
        (lambda: tar_of({"/etc/passwd": ""}), "below the home"),
        (lambda: tar_of({"Users/me/.gitconfig": ""}), "own path in front"),
        (lambda: tar_of({".vimrc": link_to("/Users/me/dotfiles/vimrc")}), "tar -h"),
        (lambda: tar_of({"x": link_to(".codex"), "x/auth.json": "{}"}), "below a file or a link"),
        (lambda: tar_of({"pipe": {"entry": {"type": tarfile.FIFOTYPE}}}), "device or a pipe"),
        (lambda: tar_of({".claude.json": "{oops"}), "not a JSON object"),
        (lambda: tar_of({"big": bytes(33 << 20)}, "w:gz"), "32 MiB"),
        (huge_header, "32 MiB"),
    ],
)
def test_what_cannot_be_a_home_is_refused(me, make, phrase):
    me.cli("home set", stdin=make()).refused(2, phrase)
    assert me.json("home ls") == []
