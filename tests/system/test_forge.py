"""Code comes from a real Gitea and goes back to it, with a token that can do no more than that."""

import base64
import json
import shlex
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests.support.daemon import daemon_at_work
from tests.support.gitea import HOST, gitea, gitea_program
from tests.support.internet import PUBLIC, own_network, with_hosts
from tests.support.laptop import Laptop
from tests.support.model_api import ModelApi, bash, say
from tests.support.receipts import delegated, settled

URL = f"https://{HOST}/me/app.git"
SEED = f"""git init -q ../lib; (cd ../lib; echo lib > lib.txt; git add .; git commit -qm lib)
    git -C ../lib push -q $FORGE/lib.git main
    git init -q; git lfs track '*.bin' >/dev/null; echo large > data.bin; echo 0 > retries
    git submodule add -q ../lib lib; git config -f .gitmodules submodule.lib.url https://{HOST}/me/lib.git
    git add .; git commit -qm Start; git tag v1; echo 1 > retries; git commit -qam Later
    git -c lfs.locksverify=false push -q $FORGE/app.git main v1"""


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder, program = tmp_path_factory.mktemp("forge"), gitea_program()
    (folder / "hosts").write_text(f"{PUBLIC} {HOST}\n127.0.0.1 localhost\n")
    with ExitStack() as stack:
        stack.enter_context(own_network())
        forge, api = stack.enter_context(gitea(program, folder)), stack.enter_context(ModelApi())
        flags = ("--driver", "container", "--egress", "open", "--box-ca-file", forge.certificate)
        daemon = stack.enter_context(daemon_at_work(api.url, *flags, command=with_hosts(folder / "hosts")))
        me = daemon.start().person("alice")
        for name in ("app", "lib"):
            forge.api("POST", "user/repos", name=name, private=True)
        login = {"FORGE": f"https://me:{forge.tokens[1]}@{HOST}/me", "GIT_SSL_CAINFO": str(forge.certificate)}
        seed = f"mount --bind {folder}/hosts /etc/hosts\n{SEED}"
        Laptop(folder / "laptop", me, **login).shell(f"unshare --mount bash -ec {shlex.quote(seed)}").ok()
        me.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
        for workspace in ("default", "locked"):
            me.set_secret("FORGE_TOKEN", forge.tokens[0], "-w", workspace, "--host", HOST, "--git-only")
        me.set_secret("PR_TOKEN", forge.tokens[1], "-w default --host", HOST)
        yield SimpleNamespace(forge=forge, api=api, daemon=daemon, me=me)


def test_a_private_repository_is_cloned_fixed_pushed_and_proposed(world):
    me, forge = world.me, world.forge
    script = world.api.script(
        bash("cat data.bin lib/lib.txt > seen; git add seen; git commit -qm 'Note it'; echo new > new.bin"),
        say("Fixed"),
        bash("echo 3 > retries"),
        say("More"),
    )
    body = shlex.quote(json.dumps({"head": "hopd/fix", "base": "main", "title": "Fix it"}))
    propose = f"""curl -sS -H "Authorization: token $PR_TOKEN" --json {body} https://{HOST}/api/v1/repos/me/app/pulls"""
    box = delegated(
        me, "--agent --name fix --repo", URL, "--push --then", shlex.quote(propose), "--check true --", script
    )
    assert (box["status"], box["state"], box["run"]["pushed"]) == ("done", "archived", True), box["message"]
    assert forge.branches("app")["hopd/fix"] == box["run"]["head_commit"]
    assert [(it["title"], it["head"]["ref"]) for it in forge.api("GET", "repos/me/app/pulls")] == [
        ("Fix it", "hopd/fix")
    ]
    assert "+large\n+lib\n" in me.cli("diff fix").ok()

    me.cli("continue fix three retries").ok()
    (later,) = settled(me, "fix")
    assert (later["state"], later["run"]["base_commit"]) == ("archived", box["run"]["base_commit"]), later["message"]
    assert forge.branches("app")["hopd/fix"] == later["run"]["head_commit"] != box["run"]["head_commit"]
    reader = delegated(me, "--repo", URL, "--ref hopd/fix cat new.bin retries; git rev-parse HEAD~")
    assert reader["result"].split() == ["new", "3", box["run"]["head_commit"]]
    assert not any(token.encode() in world.daemon.stored_bytes() for token in forge.tokens)


def test_a_ref_is_checked_out_and_a_failed_clone_says_what_to_do(world):
    assert delegated(world.me, "--repo", URL, "--ref v1 cat retries")["result"] == "0"
    assert "the clone exited with status" in delegated(world.me, "--repo", URL, "--ref nosuch true")["message"]
    assert "--git-only" in delegated(world.me, "-w tokenless --repo", URL, "true")["message"]


def test_a_git_only_token_moves_only_hopds_branches_even_for_root(world):
    me, forge = world.me, world.forge
    before = forge.branches("app")
    me.ssh("root.locked", f"git clone -q {URL} && cd app && git commit -qm x --allow-empty").ok()

    def push(words):
        return me.ssh("root", f"cd app; sudo -E git -c safe.directory='*' push origin {words}")

    for refused in ("HEAD:main", "+HEAD~2:main", ":main", "HEAD:refs/tags/v2", "HEAD:refs/heads/hopd/ok HEAD:main"):
        assert "may only make or move hopd/* branches" in push(refused).err, refused
    assert "may only" in push("HEAD:refs/for/main/topic").err and forge.branches("app") == before
    for allowed in ("HEAD:refs/heads/hopd/mine", "+HEAD~:hopd/mine"):
        push(allowed).ok()
    assert "may only" in push(":hopd/mine").err and "push options" in push("-o x HEAD:hopd/mine").err
    me.ssh("root", "cd app; head -c 3M /dev/urandom > big; git add big; git commit -qm big").ok()
    assert "may only" in push("HEAD:main").err and push("HEAD:hopd/mine").status == 0

    for login in ('-H "Authorization: token $FORGE_TOKEN"', '-u "me:$FORGE_TOKEN"', ""):
        for path in (
            "api/v1/user",
            "api/v1/repos/me/app/raw/info/refs?service=git-upload-pack",
            "me/app/raw/main/retries",
        ):
            code = me.ssh("root", f"curl -s -o /dev/null -w '%{{http_code}}' {login} 'https://{HOST}/{path}'").ok()
            assert code in ("401", "404"), (login, path)


def test_lfs_does_not_hand_the_token_back(world):
    pointer = world.me.ssh("echo.locked", f"git clone -q {URL}; git -C app show HEAD:data.bin").ok().split()
    asked = {"operation": "download", "objects": [{"oid": pointer[3].removeprefix("sha256:"), "size": 6}]}
    types = " ".join(f"-H '{name}: application/vnd.git-lfs+json'" for name in ("Accept", "Content-Type"))
    reply = world.me.ssh("echo", f"curl -s --compressed {types} -d '{json.dumps(asked)}' {URL}/info/lfs/objects/batch")
    login = json.loads(reply.ok())["objects"][0]["actions"]["download"]["header"]["Authorization"]
    assert world.forge.tokens[0] not in reply.out + base64.b64decode(login.split()[1]).decode()
