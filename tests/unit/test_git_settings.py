"""Which of a laptop's git settings a box keeps. This uses the real git, with a folder for the box's home."""

import os
import subprocess
from pathlib import Path

import pytest

import box_guest
from box_guest.commands.git_settings import adapt_to_the_box


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("GIT_", "XDG_", "GNUPG", "SSH_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".gitconfig").write_text("[user]\nname = Ada\nemail = ada@laptop.test\n")
    return tmp_path


def git(*words):
    return subprocess.run(["git", *words], capture_output=True, text=True).stdout


def kept(home, *settings):
    """Adds the settings, and returns those that git still has in the box."""
    for key, value in settings:
        git("config", "--global", "--add", key, value)
    assert all(value in git("config", "--get-all", key).splitlines() for key, value in settings)
    adapt_to_the_box(str(home))
    return [(key, value) for key, value in settings if value in git("config", "--get-all", key).splitlines()]


def make_a_key(home, passphrase):
    (home / ".ssh").mkdir()
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", passphrase, "-f", home / ".ssh/key"], check=True)


ONLY_FOR_A_LAPTOP = [
    ("commit.gpgSign", "true"),
    ("tag.forceSignAnnotated", "true"),
    ("merge.verifySignatures", "true"),
    ("core.editor", "'C:/Program Files (x86)/Editor/editor.exe' --wait"),
    ("core.pager", "no-such-pager --dark"),
    ("pager.log", "no-such-pager | less"),
    ("core.sshCommand", "no-such-ssh.exe"),
    ("diff.external", "no-such-differ"),
    ("merge.trees.name", "Merges syntax trees"),
    ("merge.trees.driver", "no-such-merger %O %A %B"),
    ("filter.lfs.process", "/opt/homebrew/bin/git-lfs filter-process"),
    ("credential.helper", "osxkeychain"),
    ("credential.https://forge.test.helper", "!/opt/homebrew/bin/gh auth git-credential"),
    ("core.hooksPath", "~/hooks"),
    ("http.sslCAInfo", "/Users/ada/company.pem"),
    ("http.sslBackend", "schannel"),
    ("http.proxy", "http://127.0.0.1:7890"),
    ("url.git@forge.test:.insteadOf", "https://forge.test/"),
    ("url.ssh://git@forge.test/.pushInsteadOf", "https://forge.test/"),
    ("core.autocrlf", "true"),
]
FOR_ANYWHERE = [
    ("alias.st", "status"),
    ("user.signingKey", "0123456789ABCDEF"),
    ("sequence.editor", "sed -i 1d"),
    ("pager.branch", "false"),
    ("pager.show", "LESS=R cat"),
    ("merge.ours.driver", "true"),
    ("filter.crypt.clean", "no-such-encrypter"),
    ("credential.helper", "store"),
    ("credential.helper", "!f() { echo password=$TOKEN; }; f"),
    ("credential.https://forge.test.helper", ""),
    ("core.hooksPath", ".githooks"),
    ("commit.template", "~/.gitconfig"),
    ("url.git@forge.test:.insteadOf", "forge:"),
    ("url.https://forge.test/.insteadOf", "git@forge.test:"),
    ("url.https://mirror.test/.insteadOf", "https://forge.test/"),
    ("core.autocrlf", "input"),
]


def test_only_what_cannot_work_is_taken_out_and_the_file_says_so(home):
    assert kept(home, *ONLY_FOR_A_LAPTOP, *FOR_ANYWHERE) == FOR_ANYWHERE
    adapted = (home / ".gitconfig").read_text()
    assert "commit.gpgsign" in adapted.splitlines()[-1]
    adapt_to_the_box(str(home))
    assert (home / ".gitconfig").read_text() == adapted


@pytest.mark.parametrize(("passphrase", "signs"), [("", True), ("a passphrase", False)])
def test_commits_are_still_signed_with_a_key_that_the_box_can_use(home, passphrase, signs):
    make_a_key(home, passphrase)
    signing = ("commit.gpgSign", "true")
    assert (signing in kept(home, ("gpg.format", "ssh"), ("user.signingKey", f"{home}/.ssh/key"), signing)) is signs


def test_a_rewrite_to_ssh_stays_with_a_key(home):
    make_a_key(home, "")
    assert kept(home, ("url.git@forge.test:.insteadOf", "https://forge.test/"))


def test_includes_are_followed_through_links_and_circles_and_past_a_broken_file(home):
    (home / "dotfiles").mkdir()
    (home / "dotfiles/first").write_text("[include]\npath = second\n")
    (home / "second").write_text('[commit]\ngpgSign\n[includeIf "gitdir:/nowhere/"]\npath = ~/first\npath = broken\n')
    (home / "broken").write_text("[oops")
    (home / "first").symlink_to("dotfiles/first")
    kept(home, ("include.path", "~/first"), ("include.path", "~/missing"))
    assert git("config", "commit.gpgSign") == "" and git("config", "user.name") == "Ada\n"


def test_a_clones_token_takes_the_place_of_the_helpers_that_gh_set_up(home):
    key = "credential.https://localhost.helper"
    kept(home, (key, ""), (key, "!true auth git-credential"))
    git("init", "origin")
    git("-C", "origin", "commit", "--allow-empty", "-m", "Start")
    clone = Path(box_guest.__file__).parent / "bin/clone"
    subprocess.run(["sh", clone, f"file://localhost{home}/origin", "app", "", "TOKEN"], check=True)
    (helper,) = git("config", "--get-all", key).splitlines()
    assert "$TOKEN" in helper
