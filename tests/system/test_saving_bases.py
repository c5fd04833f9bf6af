"""A save's patch and its branch agree, and neither has what was there before the run or came from main."""

import pytest

from tests.support.saving import Home, files_in

PROJECT = """git init -q; seq 20 > code; echo 1 > lock; echo old > gone; git add .; git commit -qm one
    git clone -q . $ELSEWHERE; git remote add origin $ELSEWHERE; git fetch -q"""
SET_UP = "echo 2 > lock; rm gone; echo KEY=1 > .env; mkdir -p node_modules/x; touch node_modules/x/i.js"
MAIN_MOVES = "cd $ELSEWHERE; touch theirs; sed -i s/^2$/two/ code; git add .; git commit -qm upstream"
WORK = "sed -i s/^19$/nineteen/ code"


@pytest.fixture
def home(tmp_path):
    (it := Home(tmp_path)).shell(PROJECT).ok()
    return it


def after(home, script, before=""):
    home.shell(before).ok()
    home.begin()
    home.shell(script).ok()
    return home.save()


def in_the_branch(home, saved):
    """The files that any of its own commits touches. The patch must lead from its base to its tip."""
    fetched, branch = saved.fetched(), saved.branches[""]
    base, tip = branch["merge_base"], branch["tip"]
    apply = f"git read-tree {base}; git apply --cached --allow-empty; git diff --cached --name-only {tip}"
    assert home.shell(apply, fetched, stdin=saved.patch).ok() == ""
    return set(home.shell(f"git log -c --format= --name-only {base}..{tip}", fetched).ok().split())


WAYS_TO_LEAVE_IT = {
    "uncommitted": "true",
    "staged": "git add -A",
    "committed": "git add -A; git commit -qm work",
    "committed apart": "git commit -qm work code; git add -A; git commit -qm rest",
    "committed first": "git add .env lock; git commit -qm rest; git commit -qam work",
    "on a merged branch": "git switch -qc w; git add -A; git commit -qm work; git switch -q -; git merge --no-ff -q w",
}


@pytest.mark.parametrize("ending", WAYS_TO_LEAVE_IT.values(), ids=list(WAYS_TO_LEAVE_IT))
def test_what_the_set_up_left_is_in_no_commit(home, ending):
    saved = after(home, f"{WORK}; echo MORE=2 >> .env; {ending}", SET_UP)
    assert in_the_branch(home, saved) == {"code"} and not saved.kept_because
    assert saved.files == {"code": "modified", ".env": "left out"} and b"MORE=2" in saved.parts[1]
    assert home.save().branches[""]["tip"] == saved.branches[""]["tip"]
    files = files_in(home.app)
    assert saved.rebuilt() == files
    home.shell("git add -A; git commit -qm again").ok()
    assert in_the_branch(home, home.save()) == {"code"}


def test_a_commit_that_is_made_again_keeps_its_author_and_message(home):
    saved = after(home, f"{WORK}; git add -A; git commit -qm Fix -m Why --author 'Ada <ada@box.test>'", SET_UP)
    log = "git log -1 --format='%an %at %B'"
    assert home.shell(log, saved.fetched()).ok() == home.shell(log).ok()


def test_a_lock_file_that_the_run_changes_too_is_its_work(home):
    saved = after(home, "echo 3 >> lock; git commit -qam more", SET_UP)
    assert in_the_branch(home, saved) == {"lock"} and b"-1\n+2\n+3\n" in saved.patch


def test_an_ignored_file_that_was_there_is_not_committed_by_force(home):
    saved = after(
        home, f"{WORK}; git add -f .env code; git commit -qm x", "echo 1 > .env; echo .env > .git/info/exclude"
    )
    assert in_the_branch(home, saved) == {"code"}


def test_a_file_of_an_earlier_attempt_stays_when_the_source_has_one_of_that_name(home):
    saved = after(home, "echo work > new")
    (home.original / "new").write_text("the source's own")
    saved.rebuilt()
    home.shell("echo more >> new; git commit -qam more").ok()
    assert files_in(home.save().fetched())["new"][0] == b"work\nmore\n"


@pytest.mark.parametrize(
    "update",
    [
        "git pull -q --rebase origin main",
        "git fetch -q; git merge -q origin/main",
        "git pull -q --no-rebase $ELSEWHERE main",
    ],
)
def test_what_a_newer_main_brought_is_not_the_work(home, update):
    saved = after(home, f"{WORK}; git commit -qam work; ({MAIN_MOVES}); {update}")
    assert saved.files == {"code": "modified"} and in_the_branch(home, saved) == {"code"} and b"+two" not in saved.patch
    assert "upstream" not in [commit["subject"] for commit in saved.branches[""]["commits"]]
    saved.rebuilt()
    assert home.save().patch == saved.patch


@pytest.mark.parametrize(
    "update",
    ["git commit -qm work new; git pull -q --rebase --autostash", "git commit -qam work; git pull -q --no-rebase"],
)
def test_the_change_of_the_set_up_stays_out_when_main_changes_that_file_too(home, update):
    saved = after(home, f"touch new; git add new; ({MAIN_MOVES}); {update} origin main", "echo set-up >> code")
    assert saved.files == {"new": "added"} and in_the_branch(home, saved) == {"new"} and not saved.kept_because


def test_a_resolution_that_drops_the_work_of_main_is_in_the_patch(home):
    saved = after(home, f"{WORK}; git commit -qam work; ({MAIN_MOVES}); git pull -q --no-rebase -s ours origin main")
    in_the_branch(home, saved)
    assert saved.files == {"code": "modified", "theirs": "deleted"} and b"-two\n+2\n" in saved.patch


def test_a_run_cannot_hide_its_work_by_pushing_it_to_main(home):
    push = "git -C $ELSEWHERE switch -q --detach; git push -q origin main"
    assert after(home, f"{WORK}; git commit -qam work; {push}").files == {"code": "modified"}


@pytest.mark.parametrize(
    ("script", "subject"),
    [
        (WORK, "Spell out nineteen"),
        (f"{WORK}; git commit -qam work; touch a b", "Add a and b"),
        ("git commit -qm x --allow-empty; rm code lock gone; touch a b", "Update a, b, code and 2 other files"),
        (f"git commit -qm x --allow-empty; touch {'x' * 80}", "Add 1 file"),
    ],
)
def test_the_commit_of_what_was_left_says_what_it_is(home, script, subject):
    home.begin()
    home.shell(script).ok()
    assert home.save("Spell out nineteen").branches[""]["commits"][-1]["subject"] == subject


SHA256_PROJECT = """git init -q --object-format=sha256; mkdir far; touch far/away; seq 20 > code; echo 1 > lock
    git add .; git commit -qm one"""


@pytest.mark.parametrize("cwd", ["app", "~"])
def test_a_sha256_repository_is_saved_alike_at_the_root_and_below_it(tmp_path, cwd):
    home = Home(tmp_path)
    home.shell(f"{SHA256_PROJECT}; git sparse-checkout set near; echo 2 > lock").ok()
    home.begin(cwd)
    home.shell(f"{WORK}; git commit -qam work").ok()
    (branch,) = home.save().branches.values()
    assert home.shell(f"git diff --name-only {branch['base']} {branch['tip']}").ok() == "code\n"


def test_a_sha256_clone_with_a_submodule_is_saved(tmp_path):
    home = Home(tmp_path)
    library = f"mkdir $ELSEWHERE-lib; (cd $ELSEWHERE-lib; {SHA256_PROJECT}); git submodule add -q $ELSEWHERE-lib lib"
    home.shell(f"mkdir $ELSEWHERE; cd $ELSEWHERE; {SHA256_PROJECT}; {library}; git commit -qm lib").ok()
    saved = after(home, f"git clone -q --recurse-submodules $ELSEWHERE clone; cd clone; {WORK}")
    branch = saved.branches["clone"]
    assert home.shell(f"git -C clone diff --name-only {branch['base']} {branch['tip']}").ok() == "code\n"
