import pytest

from box_guest.saving.set_up_inputs import inputs_at
from tests.support.daemon import run


@pytest.mark.parametrize(
    ("set_up", "depends_on_the_source"),
    [
        ("pip install .", True),
        ("python3 -m pip install --user '.[test]'", True),
        ("uv pip install pytest ./server && echo done", True),
        ("cargo install --locked --path .", True),
        ("sh install.sh", True),
        ("pip install -e .", False),
        ("pip install --editable '.[test]'", False),
        ("pip install -r ./requirements.txt; ls .", False),
        ("npm ci", False),
    ],
)
def test_a_set_up_that_installs_a_copy_of_the_source_depends_on_it(tmp_path, set_up, depends_on_the_source):
    (tmp_path / "install.sh").write_text("pip3 install .\n")
    commit = "git add -A; git -c user.name=Me -c user.email=me@example.org commit -qm Change"
    run("sh", "-ec", f"git init -q; echo 1 > app.py; {commit}; echo 2 > app.py; {commit}", cwd=tmp_path).ok()
    before, after = (inputs_at(str(tmp_path), set_up, ref) for ref in ("HEAD^", "HEAD"))
    assert (before != after) is depends_on_the_source
