"""After any run, all that it did in its folder can be had back, or the save says why not. With the real git."""

import json
import os
import random
import sys

import pytest

from tests.support.saving import Home, files_in

PROJECT = r"""git init -q; mkdir pkg docs; seq 9 > pkg/a; seq 5 > pkg/b; echo c > docs/c; echo top > top
    printf '*.log\nbuild/\n' > .gitignore; git add .; git commit -qm one; echo more >> top; git commit -qam two
    git branch old HEAD~"""
SUBMODULE = """git init -q $ELSEWHERE; (cd $ELSEWHERE; echo s > s; echo u > untouched; git add .; git commit -qm s)
    git submodule add -q $ELSEWHERE sub; git commit -qm submodule"""
LFS = "git lfs install --local; git lfs track a; echo large > a; git add .; git commit -qm large"
IDENT = "echo '*.c ident' > .gitattributes; printf '$Id$\nint a;\n' > x.c; git add .; git commit -qm c; rm x.c"


@pytest.fixture
def home(tmp_path):
    (it := Home(tmp_path)).shell(PROJECT).ok()
    return it


def after(home, script, before="", cwd="app"):
    home.shell(before).ok()
    home.begin(cwd)
    home.shell(script).ok()
    return home.save()


def assert_whole(home, saved):
    """By each of the three ways back: the patch, the branch, and a rebuilt box."""
    files = files_in(home.app)
    assert not saved.kept_because and saved.patched() == files
    ignored = {path for path, change in saved.files.items() if change == "ignored"}
    fetched = files_in(saved.fetched())
    assert {path: fetched.get(path) for path in saved.files.keys() - ignored} == {
        path: files.get(path) for path in saved.files.keys() - ignored
    }
    assert saved.rebuilt() == files
    again = home.save()
    assert not again.kept_because and again.branches[""]["tip"] == saved.branches[""]["tip"]
    assert again.patched() == files


ORDINARY = {
    "nothing": "true",
    "edits": r"echo x >> pkg/a; rm top; chmod +x pkg/b; ln -s pkg link; printf 'a\0\r\n' > 'new é'",
    "odd names": r"""touch -- $'line\nbreak' '"quoted"' 'back\slash' $'\xff' ':(top)x' '*' -n ' '""",
    "commits": "echo x >> pkg/a; git commit -qam first; git mv top pkg/; git commit -qm second; echo y >> pkg/b",
    "staged": "echo x >> pkg/a; touch new; git add .; git rm -q top",
    "intent to add": "echo x > new; git add -N new",
    "moved and edited": "git mv pkg/a pkg/z; echo x >> pkg/z",
    "amend": "echo x >> top; git commit -qa --amend -m better",
    "reset": "echo x >> top; git commit -qam undone; git reset -q --hard HEAD~2",
    "rebase": "git switch -q old; echo x >> pkg/a; git commit -qam x; git rebase -q main",
    "new branch": "git switch -qc fix; echo x >> pkg/a; git commit -qam x",
    "older branch": "git switch -q old",
    "detached": "git switch -q --detach; echo x >> top; git commit -qam x",
    "merge": "git switch -qc fix old; echo x >> pkg/a; git commit -qam x; git switch -q main; git merge -q fix",
    "orphan": "git switch -q --orphan fresh; echo x > only; git add .; git commit -qm x",
    "stash popped": "echo x >> top; git stash -q; git stash pop -q",
    "tag": "echo x >> top; git commit -qam x; git tag -am release v1",
    "gc": "echo x >> top; git commit -qam x; git gc -q --prune=now",
    "worktree removed": "git worktree add -qd $ELSEWHERE; git worktree remove $ELSEWHERE",
    "installs and builds": "mkdir -p node_modules/x .venv build; touch node_modules/x/i.js .venv/a build/out run.log",
    "ignored but added": "echo x > keep.log; git add -f keep.log; git commit -qm log; echo y >> keep.log",
    "file becomes folder": "rm top; mkdir top; echo x > top/in; rm -r docs; echo x > docs",
    "folder becomes link": "mv pkg other; ln -s other pkg",
    "assumed unchanged": "git update-index --assume-unchanged top; echo x >> top",
    "skip worktree": "git update-index --skip-worktree top; echo x >> top",
    "same size and time": "cp -p top $ELSEWHERE; sed -i s/top/pot/ top; touch -r $ELSEWHERE top",
    "excluded": "echo mine >> .git/info/exclude; echo x > mine",
    "bisected": "git bisect start -- >/dev/null; git bisect reset >/dev/null",
    "identity": "git config user.name Agent; echo x >> top; git commit -qam x",
    "a fixture like a cache": "mkdir fixture; echo x | tee fixture/CACHEDIR.TAG > fixture/case",
    "nested repository": "git init -q inner; cd inner; echo x > f; git add .; git commit -qm f; echo y > g",
}


@pytest.mark.parametrize("script", ORDINARY.values(), ids=list(ORDINARY))
def test_an_ordinary_run_is_saved_whole(home, script):
    assert_whole(home, after(home, script))


STASH_IN_CONFLICT = "echo x >> top; git stash -q; echo y >> top; git commit -qam y; ! git stash pop -q"
LEFT_BEHIND = {
    "detached worktree": ("git worktree add -qd $ELSEWHERE; git -C $ELSEWHERE commit -qm x --allow-empty", "worktree"),
    "dirty worktree": ("git worktree add -qd $ELSEWHERE; echo x > $ELSEWHERE/new", "worktree"),
    "worktree inside": ("git worktree add -qb w .w; git -C .w commit -qm x --allow-empty", "worktree"),
    "staged only": ("cp top $ELSEWHERE; echo x >> top; git add top; cp $ELSEWHERE top", "top that is only staged"),
    "staged and removed": ("echo x > new; git add new; rm new", "new that is only staged"),
    "new closed folder": ("mkdir d; echo x > d/f; chmod 644 d", "Permission denied"),
    "tracked closed folder": ("chmod 644 pkg", "Permission denied"),
    "unlistable folder": ("echo x > pkg/new; chmod 311 pkg", "Permission denied"),
    "unreadable file": ("echo x > new; chmod 0 new", "Permission denied"),
    "stash": ("echo x >> top; git stash -q", "stash"),
    "other branch": ("git switch -qc w; git commit -qm x --allow-empty; git switch -q main", "another branch"),
    "on no branch": ("git switch -q --detach; git commit -qm x --allow-empty; git switch -q main", "no branch"),
    "note": ("git notes add -m remember", "another branch"),
    "conflict": ("git switch -q old; echo x >> top; git commit -qam x; ! git merge -q main", "unfinished"),
    "half a rebase": ("git switch -q old; echo x >> top; git commit -qam x; ! git rebase -q main", "unfinished"),
    "stash in conflict": (STASH_IN_CONFLICT, "conflict in top"),
    "conflict added": (f"{STASH_IN_CONFLICT}; git add -A; git stash drop -q", "conflict in top"),
    "hook": ("echo 'exit 1' > .git/hooks/pre-push", ".git/hooks/pre-push"),
    "file in .git": ("echo plan > .git/NOTES", ".git/NOTES"),
    "alias": ("git config alias.st status", "alias.st"),
    "lossy filter": ("git config filter.cut.clean 'head -1'; echo 'n filter=cut' > .gitattributes; seq 3 > n", "cut"),
    "pushed to a folder": (
        "git init -q --bare $ELSEWHERE; git remote add near $ELSEWHERE; git switch -qc w; git commit -qm x "
        "--allow-empty; git push -q near w; git switch -q main; git branch -qD w",
        "another branch",
    ),
    "nested stash": ("git init -q in; cd in; git commit -qm x --allow-empty; touch f; git stash -qu", "(in in)"),
    "lfs": ("git lfs install --local; git lfs track a; echo large > a", "LFS"),
    "lfs removed again": (f"{LFS}; git rm -q a; git commit -qm gone", "LFS"),
    "too large": ("head -c 40M /dev/urandom > big", "over the limit"),
}


@pytest.mark.parametrize(("script", "why"), LEFT_BEHIND.values(), ids=list(LEFT_BEHIND))
def test_what_no_save_can_hold_is_named(home, script, why):
    assert why in after(home, script).kept_because


def test_the_branch_has_the_runs_own_commits_and_one_more(home):
    saved = after(home, "echo x >> top; git commit -qam 'Fix it' --author 'Ada <ada@box.test>'; echo y > new")
    log = home.shell("git log --format='%an: %s' main..", saved.fetched()).ok()
    assert log == "Dev: Add new\nAda: Fix it\n"
    assert home.shell("git status --short; git log -1 --format=%s").ok() == "?? new\nFix it\n"


def test_what_was_there_before_the_run_is_not_its_work(home):
    before = "echo set-up > made; echo dirty >> pkg/b; echo s >> docs/c; git stash -q -- docs; echo 1 > s; git add s"
    saved = after(home, "echo x >> top", before)
    assert saved.files == {"top": "modified"} and not saved.kept_because
    assert home.shell("git diff --name-only main", saved.fetched()).ok() == "top\n"
    assert files_in(home.app) == saved.rebuilt() and home.save().files == {"top": "modified"}


@pytest.mark.parametrize("is_before", [False, True])
def test_a_sparse_checkout_deletes_nothing(home, is_before):
    sparse = "git sparse-checkout set pkg"
    saved = after(home, f"{'true' if is_before else sparse}; echo x >> pkg/a", sparse * is_before)
    assert saved.files == {"pkg/a": "modified"} and not saved.kept_because
    assert home.shell("git diff --name-only main HEAD", saved.fetched()).ok() == "pkg/a\n"


def test_leaving_a_sparse_checkout_adds_nothing(home):
    assert after(home, "git sparse-checkout disable", "git sparse-checkout set pkg").files == {}


def test_a_run_below_the_root_gives_a_patch_for_the_root(home):
    saved = after(home, "echo x >> pkg/a; echo y >> top", cwd="app/pkg")
    assert saved.files == {"pkg/a": "modified", "top": "modified"}
    assert_whole(home, saved)


def test_a_patch_applies_to_a_file_with_an_expanded_id(home):
    saved = after(home, "echo 'int b;' >> x.c", f"{IDENT}; git checkout -q x.c")
    assert saved.patched()["x.c"][0].endswith(b"int a;\nint b;\n")
    assert home.shell("git show HEAD:x.c", saved.fetched()).ok() == "$Id$\nint a;\nint b;\n"


@pytest.mark.parametrize("attribute", ["text eol=crlf", "text=auto", "-text"])
def test_a_patch_applies_whatever_the_line_ends(home, attribute):
    before = rf"echo '*.bat {attribute}' > .gitattributes; printf 'a\r\nb\r\n' > x.bat; git add .; git commit -qm bat"
    saved = after(home, r"printf 'c\r\n' >> x.bat", before)
    assert saved.patched()["x.bat"][0].split() == [b"a", b"b", b"c"] and not saved.kept_because
    assert home.shell("git diff --numstat main HEAD", saved.fetched()).ok() == "1\t0\tx.bat\n"


@pytest.mark.parametrize("last", ["echo y > t", "cd ..; git commit -qam bump"])
def test_work_in_a_submodule_gets_a_branch_of_its_own(home, last):
    saved = after(home, f"cd sub; echo x >> s; git commit -qam inner; {last}", SUBMODULE)
    files = files_in(home.app)
    assert not saved.kept_because and list(saved.branches) == ["", "sub"] and saved.patched() == files
    assert saved.rebuilt() == files and "inner" in home.shell("git -C sub log --format=%s").ok()


def test_checking_out_a_submodule_is_not_work(home):
    saved = after(home, "git submodule update -q --init; echo x >> sub/s", f"{SUBMODULE}; git submodule deinit -q sub")
    assert saved.files == {"sub/s": "modified"} and not saved.kept_because


def test_lfs_files_that_were_on_another_branch_are_not_new(home):
    assert not after(home, "git switch -q large", f"git switch -qc large; {LFS}; git switch -q main").kept_because


def test_a_virtualenv_is_not_work_but_code_beside_it_is(home):
    assert list(after(home, "mkdir -p tool/bin; touch tool/{pyvenv.cfg,bin/python,main.py}").files) == ["tool/main.py"]


def test_only_what_a_real_virtualenv_installed_is_left_out(home):
    script = f"{sys.executable} -m venv tools; touch tools/{{gen.py,bin/deploy,lib/util.py,include/own.h}}"
    assert set(after(home, script).files) == {
        "tools/gen.py",
        "tools/bin/deploy",
        "tools/lib/util.py",
        "tools/include/own.h",
    }


def test_a_long_history_that_no_remote_has_gives_the_same_bytes_in_each_save(home):
    large = "head -c 600k /dev/urandom > large; git add .; git commit -qm large"
    first = after(home, "git checkout -q old -- top", large)
    home.shell("echo x >> pkg/a").ok()
    second = home.save()
    assert first.parts[5][12:600_000] == second.parts[5][12:600_000]
    home.shell("git init -q ~/empty; git -C ~/empty index-pack --stdin --strict", stdin=second.parts[5]).ok()
    assert_whole(home, second)


def test_a_new_file_in_a_cache_that_is_tracked_is_work(home):
    before = "mkdir -p node_modules/x; touch node_modules/x/i.js; git add .; git commit -qm x; touch node_modules/old"
    assert after(home, "touch node_modules/x/new.js", before).files == {"node_modules/x/new.js": "added"}


def test_too_much_ignored_output_keeps_the_box_and_the_branch_is_saved(home):
    saved = after(home, "echo x >> top; mkdir build; head -c 30M /dev/urandom > build/out")
    assert "git ignores" in saved.kept_because and files_in(saved.fetched())["top"][0].endswith(b"x\n")


def test_a_repository_that_the_run_removed_is_not_a_loss_of_its_files(home):
    saved = after(home, "echo x >> top; rm -rf .git")
    assert saved.files == {"top": "modified"} and saved.patched() == files_in(home.app)


def test_a_repository_that_the_run_made_is_saved_with_its_history(tmp_path):
    home = Home(tmp_path)
    assert_whole(home, after(home, PROJECT.rpartition("\n")[0] + "; echo x >> top"))


def test_a_shallow_clone_is_saved(home):
    shallow = "mv .git $ELSEWHERE; git clone -q --depth 1 --no-checkout file://$ELSEWHERE c; mv c/.git .; rmdir c"
    assert_whole(home, after(home, "echo x >> top; git commit -qam x", f"{shallow}; git reset -q"))


def test_what_a_check_built_is_undone_and_what_it_removed_comes_back(home):
    after(home, "echo x >> top; echo y > new")
    files = files_in(home.app)
    home.shell("echo built > out; echo formatted >> top; rm new pkg/a; mkdir build; touch build/o; git add -A").ok()
    home.ask("inspect", cwd=home.cwd, inside=True, by_the_check=True, outside=False).ok()
    home.ask("reopen", cwd=home.cwd, adopt=False).ok()
    assert files_in(home.app) == files and home.save().files == {"new": "added", "top": "modified"}
    assert home.shell("git diff --cached").ok() == ""


def test_a_file_that_changes_after_the_save_is_found(home):
    after(home, "echo x >> top")

    def review():
        return json.loads(home.ask("inspect", cwd=home.cwd, inside=True, by_the_check=False, outside=False).ok())

    home.shell("echo noise > server.log").ok()
    assert review()["inside"] is None
    home.shell("echo late > pkg/late").ok()
    assert review()["inside"] == "pkg/late"


def test_a_kept_boxs_branch_grows_from_its_last_save(home):
    first = after(home, "echo x >> top").branches[""]["tip"]
    home.ask("reopen", cwd=home.cwd, adopt=True).ok()
    home.shell("echo y > new").ok()
    saved = home.save()
    assert home.shell("git rev-parse HEAD~", saved.fetched()).ok().strip() == first
    assert_whole(home, saved)


def test_several_repositories_in_the_home_are_named(home):
    home.shell("git init -q ../other").ok()
    found = json.loads(home.ask("describe", cwd=None).ok())
    assert found["cwd"] == str(home.home) and "app, other" in found["notice"] and "--cwd" in found["notice"]


OPERATIONS = (
    *("echo {text} >> {file}",) * 5,
    *("git add -A; git commit -qm {text}",) * 3,
    *("rm {file}", "chmod +x {file}", "rm {file}; ln -s {text} {file}", "git add {file}", "git mv {file} pkg/{text}"),
    *("git rm -q --cached {file}", "git restore {file}", "git restore --source HEAD {file}", "git clean -fdq"),
    *("git commit -qm {text}", "git commit -qa --amend -m {text}", "git reset -q HEAD~", "git reset -q --soft HEAD~"),
    *("git switch -qc {branch}", "git switch -q {branch}", "git switch -q --detach", "git branch -qD {branch}"),
    *("git merge -q {branch}", "git rebase -q {branch}", "git cherry-pick {branch}", "git revert HEAD"),
    *("git stash -qu", "git stash pop -q", "git tag {text}", "git gc -q", "git pack-refs --all"),
    *("git worktree add -qd $ELSEWHERE", "cd $ELSEWHERE && echo {text} >> {file} && git commit -qam {text}"),
)
EVERY_COMMIT = """git for-each-ref --format='%(objectname)' | grep -v ^$; git stash list --format=%H
    git worktree list --porcelain | sed -n 's/^HEAD //p'"""


@pytest.mark.parametrize("seed", range(int(os.environ.get("SAVING_SEEDS", "40"))))
def test_after_random_git_operations_nothing_is_lost_unless_the_box_is_kept(home, seed):
    chance, steps = random.Random(seed), []
    for number in range(chance.randint(1, 12)):
        file = chance.choice(("top", "pkg/a", "docs/c", "new", "pkg/new", "run.log"))
        words = {"text": f"w{number}", "file": file, "branch": chance.choice(("main", "old", "fix"))}
        steps.append(f"({chance.choice(OPERATIONS).format(**words)}) || true")
    print(*steps, sep="\n")
    saved = after(home, "\n".join(steps))
    if saved.kept_because:
        risky = ("stash", "switch", "worktree", "merge", "rebase", "cherry", "revert", "add {", "--soft", "--cached")
        assert any(word in step for step in steps for word in (*risky, "git add", "git mv")), saved.kept_because
        return
    wanted = home.shell(f"{EVERY_COMMIT}; git ls-files --stage | cut -d' ' -f2").ok()
    assert "missing" not in home.shell("git cat-file --batch-check", saved.fetched(), stdin=wanted).ok()
    assert_whole(home, saved)
