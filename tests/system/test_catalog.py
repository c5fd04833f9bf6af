"""Building images. `make test` has built the real ones, so these cover what that does not."""

import json
import socket

import pytest

from hopd.catalog import builder
from hopd.catalog.builds import Catalog
from hopd.catalog.recipes import load_recipes
from hopd.catalog.requirements import KEYRING
from hopd.core.errors import HopdError
from tests.support.daemon import IMAGE_DIR, after_mounts, finished, run


def test_a_failed_build_leaves_the_last_one_alone(tmp_path, api):
    (tmp_path / "base/old").mkdir(parents=True)
    (tmp_path / "base/old/root.ext4").write_text("the old disk")
    (tmp_path / "base/current").symlink_to("old")
    catalog = Catalog(tmp_path)
    assert catalog.state(catalog.recipe("base")) == "outdated"

    with pytest.raises(HopdError, match="failed while installing Debian") as failure:
        builder.build(catalog, catalog.recipe("base"), builder.Mirrors(debian=api.url), print)
    assert api.url in failure.value.detail
    assert sorted(path.name for path in (tmp_path / "base").iterdir()) == [".lock", "current", "old"]
    assert catalog.require(catalog.recipe("base")).disk.read_text() == "the old disk"


def test_a_recipe_changes_with_its_parent_but_not_with_its_words(tmp_path):
    def digest(parent, child):
        for name, text in (("parent", f'suite = "trixie"\n{parent}'), ("child", f'extends = "parent"\n{child}')):
            (tmp_path / name).mkdir(exist_ok=True)
            (tmp_path / name / "recipe.toml").write_text(f'{text}\ndescription = "{len(text)}"')
        return load_recipes(tmp_path)["child"].digest

    assert digest('packages = ["a"]', "") == digest('packages = ["a"]', "# a comment") != digest('packages = ["b"]', "")


@pytest.mark.parametrize("image", ["base", "claude-code", "codex", "docker"])
def test_an_image_holds_nothing_of_the_host_that_built_it(image):
    def look(request):
        return run("/usr/sbin/debugfs", "-R", request, IMAGE_DIR / image / "current/root.ext4").ok()

    assert "Debian GNU/Linux 13" in look("cat /usr/lib/os-release")
    assert look("cat /etc/resolv.conf") == look("cat /etc/hostname") == ""
    assert ".crt" not in look("ls /usr/local/share/ca-certificates")
    assert "mmdebstrap" not in look("ls /etc/apt/apt.conf.d")
    assert "box-guest" not in look("ls /usr/local/bin")


def hopd_build(own_daemon, tmp_path, prelude, *words):
    """Runs a command with no image built, after some shell in a mount namespace of its own."""
    daemon = own_daemon("--driver", "container", image_dir=tmp_path / "images")
    daemon.command = after_mounts(prelude)
    done = daemon.hopd(*words)
    assert not list(tmp_path.glob("images/*/.building")) and "downloading" not in done.err
    return done


@pytest.mark.parametrize(
    ("prelude", "fault", "fix"),
    [
        (f"mount --bind {KEYRING.with_name('debian-archive-removed-keys.gpg')} {KEYRING}", "too old", "dpkg -i"),
        ("export TMPDIR=/mnt; mount -t tmpfs -o size=100m small /mnt", "in /mnt, which has 100", "set TMPDIR"),
        ("export TMPDIR=/mnt; mount -t tmpfs -o noexec closed /mnt", "noexec", "set TMPDIR"),
        ("mkdir -p $HOPD_IMAGE_DIR; mount -t tmpfs -o size=1g small $HOPD_IMAGE_DIR", "images, which", "--image-dir"),
    ],
)
def test_what_a_build_lacks_is_said_before_it_starts(own_daemon, tmp_path, prelude, fault, fix):
    for command in (("catalog", "build"), ("quickstart",)):
        refused = hopd_build(own_daemon, tmp_path, prelude, *command)
        assert refused.status == 75 and fault in refused.err and fix in refused.err
    findings = json.loads(hopd_build(own_daemon, tmp_path, prelude, "doctor", "--json").out)
    (build,) = [it for it in findings if it["check"] == "build"]
    assert build["verdict"] == "fault" and fault in build["found"] and fix in build["fix"]


def test_quickstart_serves_while_the_last_image_is_built_and_stops_that_build_with_itself(own_daemon, tmp_path):
    for name in ("tools", "base", "claude-code", "docker", "agents"):
        (tmp_path / name).symlink_to(IMAGE_DIR / name)
    with socket.create_server(("127.0.0.1", 0)) as silent_mirror:
        mirror = f"http://127.0.0.1:{silent_mirror.getsockname()[1]}"
        daemon = own_daemon("--driver", "container", "--conda-mirror", mirror, image_dir=tmp_path).start("quickstart")
        person = daemon.person("reader")
        daemon.await_log("codex: still fetching uv")
        assert person.ssh("fixer:claude-code", "echo served").ok() == "served\n"
        with person.start("other:codex", "echo served too") as waiting:
            assert b"codex is still being built; waiting" in waiting.stderr.readline()
            (tmp_path / "codex/current").symlink_to(build := (IMAGE_DIR / "codex/current").readlink())
            (tmp_path / "codex" / build).symlink_to(IMAGE_DIR / "codex" / build)
            assert finished(waiting).ok() == "served too\n"
        assert daemon.stop() == 0
    assert not (tmp_path / "codex/.building").exists()


@pytest.mark.parametrize(
    ("name", "recipe", "phrase"),
    [
        ("go", 'extends = "base"\ndescription = "Go"\npackage = ["golang"]', "package: extra inputs"),
        ("go", 'extends = "go"\ndescription = "Go"', "cannot extend 'go'"),
        ("go", "extends = base", "line 1"),
        ("base", 'suite = "trixie"\ndescription = "Mine"', "cannot be an image's name"),
    ],
)
def test_an_operators_recipes_are_listed_and_their_mistakes_named(own_daemon, tmp_path, name, recipe, phrase):
    (tmp_path / "rust").mkdir()
    (tmp_path / "rust/recipe.toml").write_text('\ufeffextends = "claude-code"\r\ndescription = "Rust"\r\n')
    listed = json.loads(own_daemon().hopd("catalog", "list", "--json", "--recipes", tmp_path).ok())
    assert (listed[-1]["name"], listed[-1]["agent"], listed[-1]["state"]) == ("rust", "claude-code", "not built")
    (tmp_path / name).mkdir()
    (tmp_path / name / "recipe.toml").write_text(recipe)
    own_daemon().hopd("catalog", "list", "--recipes", tmp_path).refused(2, phrase)
