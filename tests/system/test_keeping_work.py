"""Work that would be lost where two features meet can be had back, with the real git, scp and sftp."""

import json
import re

import pytest

from tests.support.daemon import finished, run, running
from tests.support.receipts import delegated, settled
from tests.support.tasks import commit, followed_up, job, subjects

LARGE_COMMIT = "head -c 600k /dev/urandom > large; git add .; git commit -qm Large"
EVERY_REF = "'+refs/*:refs/got/*'"


@pytest.fixture
def me(with_a_stand_in):
    return with_a_stand_in


@pytest.fixture
def laptop(project):
    return project


def test_each_attempt_is_fetched_whatever_branch_the_next_one_takes(me, laptop):
    job(me, f"git switch -qc way-a; {commit('a')}; git tag try-a")
    box = followed_up(me, f"git switch -qc way-b main; git branch -D way-a; git tag -d try-a; {commit('b')}")
    assert (box["state"], box["status"]) == ("archived", "done")
    assert subjects(laptop, "hopd/job") == subjects(laptop, "way-b") == subjects(laptop, "refs/attempts/2") == ["b"]
    assert subjects(laptop, "refs/attempts/1") == subjects(laptop, "refs/earlier/1/tags/try-a") == ["a"]

    followed_up(me, commit("c"))
    listing = "git for-each-ref --format='%(refname:lstrip=2) %(subject)' refs/got"
    got = laptop.shell(f"git init -q ../all; cd ../all; git fetch -q job@hopd:app {EVERY_REF}; git fsck; {listing}")
    assert {"attempts/1 a", "attempts/2 b", "attempts/3 c", "earlier/1/heads/way-a a"} <= set(got.ok().splitlines())


def test_earlier_attempts_are_fetched_during_a_later_one_and_from_a_kept_box(me, laptop):
    job(me, commit("first"))
    me.cli("retry job").ok()
    settled(me, "job")
    me.cli("continue job -", stdin=f"{commit('third')}; box-guest ask Wait; touch more; git stash -qu").ok()
    ask = me.await_ask("Wait")
    assert subjects(laptop, "refs/attempts/1") == ["first"] and subjects(laptop, "HEAD") == ["third", "first"]
    me.cli("answer", ask["id"], "go on").ok()
    assert settled(me, "job")[0]["state"] == "suspended"

    everything = f"git init -q ../all; cd ../all; git fetch -q job@hopd:app {EVERY_REF}; git fsck; git show-ref"
    assert {"refs/got/stash", *(f"refs/got/attempts/{number}" for number in "123")} <= set(
        laptop.shell(everything).ok().split()
    )
    me.ssh("job", "rm -rf app").ok()
    assert subjects(laptop, "refs/attempts/3") == ["third", "first"]


def test_outputs_are_read_without_a_machine_and_nothing_else_is(me, laptop, daemon):
    made = "echo one > ~/report.md; mkdir -p ~/charts ~/.cache; printf '\\0\\377' > ~/charts/'a é'; touch ~/.cache/x"
    job(me, f"{made}; ln -s /etc/passwd ~/link")
    box = followed_up(me, "echo two >> ~/report.md")
    assert (box["state"], box["status"]) == ("archived", "done") and "report.md" in me.cli("show job").ok()
    assert [output["path"] for output in box["run"]["outputs"]] == ["charts/a é", "link", "report.md"]

    scp = f"scp -q -F {me.config}"
    for path in ("report.md", "'~/report.md'", "/home/dev/report.md", "'*.md'"):
        assert laptop.shell(f"{scp} job@hopd:{path} .; cat report.md; rm report.md").ok() == "one\ntwo\n"
    laptop.shell(f"{scp} -r job@hopd:charts .").ok()
    assert (laptop.folder / "charts/a é").read_bytes() == b"\0\xff"
    assert "report.md" in run("sftp", "-F", me.config, "-b", "-", "job@hopd", stdin="ls -l").ok()
    assert me.cli("output job report.md --attempt 1").ok() == "one\n"

    for path in ("link", "/etc/passwd", "../../etc/passwd", daemon.state / "sealing.key"):
        assert laptop.shell(f"{scp} job@hopd:{path} taken").status == 1 and not (laptop.folder / "taken").exists()
    target = laptop.folder / "written"
    for command in (f"put retries {target}", f"mkdir {target}", f"symlink a {target}", "rm report.md"):
        assert run("sftp", "-F", me.config, "-b", "-", "job@hopd", stdin=command, cwd=laptop.folder).status == 1
    assert not target.exists() and me.box("job")["state"] == "archived"


def test_outputs_over_the_limit_keep_the_box(me, laptop):
    box = job(me, "echo small > ~/report.md; truncate -s 40M ~/data")
    assert box["state"] == "suspended" and "32 MiB, with ~/data" in box["message"]
    assert me.cli("output job report.md").ok() == "small\n"


def test_a_script_and_data_under_dot_local_are_outputs_and_installed_tools_are_not(me, laptop):
    folders = "cd ~/.local; mkdir -p share/notes share/uv lib/python3.11/site-packages/a-1.dist-info"
    by_pip = "echo 'main()' > bin/a; echo '../../../bin/a,,' > lib/python3.11/site-packages/a-1.dist-info/RECORD"
    installed = f"{by_pip}; cp /bin/true bin; ln -s /bin/false bin; touch share/uv/x"
    box = job(me, f"{folders}; {installed}; echo date > bin/mine; echo one > share/notes/db")
    assert [output["path"] for output in box["run"]["outputs"]] == [".local/bin/mine", ".local/share/notes/db"]


@pytest.mark.parametrize(("path", "is_kept"), [("/data/a.csv", True), ("/srv/a/b", True), ("/usr/local/a", False)])
def test_data_outside_the_home_keeps_the_box(me, laptop, path, is_kept):
    box = job(me, f"{commit('work')}; sudo install -D /etc/hostname {path}")
    assert (box["status"], box["state"] == "suspended", path in box["message"]) == ("done", is_kept, is_kept)


def test_a_save_depends_on_no_other_box(me, laptop):
    me.ssh("source", f"cd app; {LARGE_COMMIT}").ok()
    job(me, commit("first"))
    me.cli("rm --purge source").ok()
    assert subjects(laptop, "hopd/job") == ["first", "Large"]
    assert followed_up(me, f"test -e large; {commit('second')}")["status"] == "done"
    assert subjects(laptop, "hopd/job") == ["second", "first", "Large"]


def test_a_machine_whose_set_up_fails_never_takes_the_place_of_the_saves(me, laptop):
    job(me, commit("first"), "--fork source --setup 'test ! -e /wrk/broken || ! box-guest ask Stuck'")
    me.ssh("source", "touch /wrk/broken").ok()
    me.cli("continue job", commit("second")).ok()
    ask = me.await_ask("Stuck")
    assert subjects(laptop, "hopd/job") == subjects(laptop, "HEAD") == ["first"]
    me.cli("answer", ask["id"], "yes").ok()
    (box,) = settled(me, "job")
    assert (box["state"], box["status"]) == ("archived", "failed") and subjects(laptop, "hopd/job") == ["first"]

    me.ssh("source", "rm /wrk/broken").ok()
    me.cli("continue job").ok()
    assert settled(me, "job")[0]["status"] == "done" and subjects(laptop, "hopd/job") == ["second", "first"]


def test_a_shared_folder_is_never_put_back(me, laptop):
    me.ssh("source", "git clone -q --bare app /wrk/origin; git clone -q file:///wrk/origin /wrk/live").ok()
    job(me, f"{commit('first')}; echo mine > loose", "--image claude --cwd /wrk/live")
    me.ssh("source", f"cd /wrk/live; {commit('later')}; echo theirs | tee loose > first").ok()
    state = "cd /wrk/live; git status --short --branch; git log --format=%s; cat first loose"
    before = me.ssh("source", state).ok()
    me.cli("push job").ok()
    assert settled(me, "job")[0]["status"] == "done" and me.ssh("source", state).ok() == before
    assert me.ssh("source", "git -C /wrk/origin show hopd/job:loose").ok() == "mine\n"
    assert followed_up(me, "true")["status"] == "done" and me.ssh("source", state).ok() == before


def test_a_failed_check_undoes_nothing_in_a_shared_folder(me, laptop):
    me.ssh("source", "git clone -q app /wrk/live").ok()
    check = "test -e theirs || ! box-guest ask Checking"
    me.cli("delegate --agent --name job --image claude --cwd /wrk/live --retries 1 --check", check, "-- true").ok()
    ask = me.await_ask("Checking")
    me.ssh("source", "cd /wrk/live; echo work | tee theirs > retries").ok()
    me.cli("answer", ask["id"], "yes").ok()
    settled(me, "job")
    assert len(me.json("show job")["attempts"]) == 2
    assert me.ssh("source", "cat /wrk/live/{theirs,retries}").ok() == "work\nwork\n"


def test_work_in_another_repository_of_the_home_has_its_own_branch(me, laptop):
    laptop.shell("git push -q source@hopd:lib main").ok()
    box = job(me, f"{commit('in-lib')}; cd ../app; {commit('in-app')}", "--fork source --cwd lib")
    assert box["state"] == "archived"
    followed_up(me, f"cd ../app; {commit('more')}")
    assert subjects(laptop, "hopd/job", "lib") == ["in-lib"] and subjects(laptop, "hopd/job") == ["more", "in-app"]


def test_a_repository_that_was_added_by_accident_is_fetched_as_its_files(me, laptop):
    job(me, f"git init -q inner; (cd inner; {commit('deep')}); git add -A; git commit -qm Everything")
    assert laptop.shell("git pull -q job@hopd:app; cat inner/deep").ok() == "deep\n"
    assert subjects(laptop, "hopd/job", "app/inner") == ["deep"]


def test_every_tag_and_side_branch_is_fetched_after_a_gc(me, laptop):
    side = f"git switch -qc side; {commit('aside')}; git tag on-side; git switch -q main"
    tags = "for number in $(seq 60); do git tag -m release v$number; done"
    box = job(
        me, f"git clone -q app copy; cd copy; {side}; {commit('own')}; {tags}; git gc -q", "--fork source --cwd ."
    )
    assert box["state"] == "archived" and subjects(laptop, "side", "copy") == ["aside"]
    assert len(laptop.shell("git fetch -q --tags job@hopd:copy; git tag").ok().split()) == 61


def test_a_save_that_fails_fails_its_task(me, laptop):
    box = job(me, "echo work > closed; chmod 0 closed")
    assert (box["status"], box["state"]) == ("failed", "suspended") and "Permission denied" in box["message"]
    assert [it["name"] for it in me.json("digest")["failed"]] == ["job"]


def test_a_box_in_the_trash_is_out_of_reach_and_comes_back_whole(me, laptop):
    box = job(me, f"{commit('first')}; echo report > ~/report.md")
    me.ssh("source", "echo unsynced > note").ok()
    source = me.box("source")
    me.cli("rm job source").ok()
    assert "no box" in laptop.shell("git fetch job@hopd:app").err and "no box" in me.ssh(source["id"], "true").err
    assert me.ssh("source", "ls").ok() == ""

    me.cli("trash restore source --as earlier").ok()
    assert me.json("trash restore job")["id"] == box["id"] and me.ssh("earlier", "cat note").ok() == "unsynced\n"
    assert followed_up(me, f"test -e ~/report.md; {commit('second')}")["status"] == "done"
    assert subjects(laptop, "hopd/job") == ["second", "first"]


def test_a_fetch_that_races_rm_makes_no_box(me, laptop):
    job(me, commit("first"), "--fork source --keep")
    for _ in range(5):
        with running("git", "ls-remote", "job@hopd:app", env=laptop.env) as fetch:
            me.cli("rm job").ok()
            finished(fetch)
        assert [box["name"] for box in me.json("ps")] == ["source"]
        me.cli("trash restore job").ok()


def test_every_backup_has_the_disks_that_hold_the_only_copy_of_work(own_daemon):
    source, target = own_daemon("--driver", "container").start(), own_daemon("--driver", "container")
    me, stash = (
        source.person("owner"),
        f"git init -q app; cd app; {commit('first')}; echo $HOPBOX_RUN > first; git stash",
    )
    for name in ("kept", "retried"):
        assert delegated(me, "--name", name, "-", stdin=stash)["state"] == "suspended"
    me.cli("retry retried").ok()
    # The removal withdraws the question just before it stops the machine, and the run must not end in between.
    me.cli("delegate --name removed -", stdin="echo half > done; box-guest ask Ever; sleep 999").ok()
    me.await_ask("Ever")
    me.cli("rm removed").ok()
    me.cli("new ordinary").ok()
    settled(me, "retried")
    source.hopd("backup", file := source.folder / "backup.tar", "--with-key").ok()

    target.hopd("restore", file).ok()
    me = target.start().same_person(me)
    for command in ("trash restore removed", "new first-try --snapshot retried-attempt-1"):
        me.cli(command).ok()
    assert json.loads(me.cli("wait removed --json").out)[0]["status"] == "cancelled"
    assert me.cli("output removed done").ok() == "half\n" and me.box("ordinary")["state"] == "archived"
    for name in ("kept", "first-try"):
        assert "first" in me.ssh(name, "git -C app stash show").ok()


def test_a_backup_of_all_disks_has_the_copy_that_a_task_began_with(own_daemon):
    source, target = own_daemon("--driver", "container").start(), own_daemon("--driver", "container")
    me = source.person("owner")
    me.ssh("origin", "echo at first > state").ok()
    delegated(me, "--name job --fork origin cat state")
    me.ssh("origin", "echo later > state").ok()
    backup = ("backup", source.folder / "backup.tar", "--disks", "--with-key")
    source.hopd(*backup, "--image-dir", source.folder / "elsewhere").refused(2, "no image folder", "--image-dir")
    source.hopd(*backup).ok()

    target.hopd("restore", source.folder / "backup.tar").ok()
    me = target.start().same_person(me)
    me.cli("retry job").ok()
    assert settled(me, "job")[0]["result"] == "at first"


def test_what_only_a_kept_disk_held_outlives_a_follow_up_until_a_purge(me, laptop):
    job(me, "echo aside > retries; git stash -q")
    assert followed_up(me, "git stash drop")["state"] == "archived"
    assert "its disk is the snapshot job-attempt-1" in me.cli("show job").ok()
    me.cli("new first --snapshot job-attempt-1").ok()
    assert me.ssh("first", "git -C app show stash:retries").ok() == "aside\n"
    me.cli("rm --purge job").ok()
    assert me.json("snapshot ls") == []


def test_a_task_that_comes_out_of_the_trash_still_has_its_start(me, laptop):
    me.ssh("source", "touch ~/from-the-source").ok()
    job(me, commit("first"))
    for command in ("rm --purge source", "rm job", "trash restore job"):
        me.cli(command).ok()
    assert followed_up(me, "test -e ~/from-the-source")["status"] == "done"


def test_a_retry_that_never_ran_hides_no_conversation(me, laptop):
    job(me, commit("first"), "--fork source --setup 'test ! -e /wrk/broken'")
    me.ssh("source", "touch /wrk/broken").ok()
    me.cli("retry job").ok()
    (box,) = settled(me, "job")
    assert (box["status"], box["result"], box["exit_code"]) == ("failed", None, None)
    me.ssh("source", "rm /wrk/broken").ok()
    followed_up(me, commit("second"))
    assert subjects(laptop, "hopd/job") == ["second", "first"]


def test_an_output_may_take_the_place_of_a_folder_of_them(me, laptop):
    job(me, "mkdir ~/report; echo one > ~/report/part")
    followed_up(me, "rm -r ~/report; echo two > ~/report")
    assert laptop.shell(f"scp -q -F {me.config} job@hopd:report .; cat report").ok() == "two\n"
    assert me.cli("output job report/part").ok() == "one\n"


def test_the_fetch_that_the_digest_and_the_receipt_print_can_be_pasted(me, laptop, daemon):
    job(me, commit("first"))
    without_the_port = me.config.read_text().replace("Host hopd", "Host localhost").replace("Port ", "# ")
    (config := laptop.folder / "config").write_text(without_the_port)
    laptop.env["GIT_SSH_COMMAND"] = f"ssh -F {config}"
    for command in ("digest", "show job"):
        printed = me.cli(command).ok()
        fetch = re.search("git fetch .*", printed)[0]
        assert laptop.shell(f"{fetch}; git log -1 --format=%s FETCH_HEAD").ok() == "first\n"
