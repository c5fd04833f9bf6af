"""Building images. `make test` has built the real ones, so these cover what that does not."""

import asyncio

import pytest

from hopd.catalog import builder
from hopd.catalog.builds import Catalog
from hopd.catalog.recipes import load_recipes
from hopd.drivers import DriverConfig
from hopd.drivers.qemu import QemuDriver
from hopd.errors import HopdError
from tests.support.daemon import IMAGE_DIR, run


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


@pytest.mark.parametrize("image", ["base", "claude-code", "codex"])
def test_an_image_holds_nothing_of_the_host_that_built_it(image):
    def look(request):
        return run("/usr/sbin/debugfs", "-R", request, IMAGE_DIR / image / "current/root.ext4").ok()

    assert "Debian GNU/Linux 13" in look("cat /usr/lib/os-release")
    assert look("cat /etc/resolv.conf") == look("cat /etc/hostname") == ""
    assert ".crt" not in look("ls /usr/local/share/ca-certificates")
    assert "mmdebstrap" not in look("ls /etc/apt/apt.conf.d")
    assert "box-guest" not in look("ls /usr/local/bin")


def test_the_probe_that_guards_kvm_tells_a_boot_from_a_hang(tmp_path):
    """It is run on emulation here, since not every host has KVM."""
    catalog, driver = Catalog(IMAGE_DIR), QemuDriver(DriverConfig(folder=tmp_path))
    image = catalog.require(catalog.recipe("base"))
    assert asyncio.run(driver.boots(image, "tcg", deadline=0.2)) is False
    assert asyncio.run(driver.boots(image, "tcg", deadline=240)) is True
    assert list(tmp_path.iterdir()) == []
