"""Users' images, from a real registry and the real buildah. What depends on the driver is in test_images_in_vms.py."""

import tarfile

import pytest

from hopd.catalog.unpacking import unpack_for_containers, write_disk
from hopd.client import AsyncHopd
from hopd.core.errors import HopdError
from hopd.system.confinement import FIRST_BOX_ID
from tests.support.archives import tar_of
from tests.support.daemon import run
from tests.support.model_api import bash, say
from tests.support.receipts import delegated, settled
from tests.support.registry import LOGIN, daemon_with_a_registry, layer, member, musl_layer
from tests.support.scenarios import any_image_is_a_box, owner_gets_in_whatever_is_removed
from tests.support.sdk import address
from tests.support.waiting import eventually
from tests.system.test_mcp import connected


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    with daemon_with_a_registry(tmp_path_factory.mktemp("registry"), "container") as it:
        it.musl = it.registry.push("musl", musl_layer())
        yield it


@pytest.fixture
def me(world):
    return world.me


def test_a_musl_image_with_no_python_git_sudo_or_bash_is_a_box(world):
    any_image_is_a_box(world)
    assert LOGIN.encode() not in world.daemon.stored_bytes()


def test_the_owner_gets_in_whatever_is_removed(me):
    owner_gets_in_whatever_is_removed(me)


def test_an_empty_image_runs_its_own_agent_and_each_other(me, world):
    me.set_secret("OPENAI_API_KEY", "sk-openai-made-up")
    me.cli("image build empty --agent-cli codex", stdin=tar_of({"Dockerfile": "FROM scratch\nCOPY . /src"})).ok()
    for choice in ("--agent", "--agent-cli claude-code", "--agent-cli opencode"):
        me.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
        box = delegated(me, choice, "--image empty", world.api.script(bash("cp /src/Dockerfile seen"), say("Copied")))
        assert box["result"] == "Copied" and "+FROM scratch" in me.cli("diff", box["name"]).ok(), box["message"]


def test_a_build_streams_caches_its_layers_and_replaces_the_image_for_new_boxes(me, world):
    def build(last):
        lines = f"FROM {world.musl}\nRUN cat /proc/sys/kernel/random/uuid > /first; echo working\nRUN {last}\n"
        return me.cli("image build app --file docker/Dev", stdin=tar_of({"docker/Dev": lines, "other": ""}))

    assert "hopd: working" in build("echo 1 > /last").err
    first = me.ssh("old:app", "cat /first /last").ok().split()
    failed = build("echo no such package; false")
    assert failed.status == 1 and "no such package" in failed.err and "the build failed" in failed.err
    assert "hopd: working" not in build("echo 2 > /last").err
    assert me.ssh("new:app", "cat /first /last").ok().split() == [first[0], "2"]

    folders = len(list(world.daemon.state.glob("user-images/*")))
    me.cli("image rm app").ok()
    me.cli("restart old").ok()
    assert me.ssh("old:app", "cat /last").ok() == "1\n" and "no image" in me.cli("new other --image app").err
    me.cli("rm --purge old new").ok()
    eventually(lambda: len(list(world.daemon.state.glob("user-images/*"))) == folders - 2, "their files go")


DEVCONTAINER = """\ufeff{ // As editors save it.
    "name": "http://not-a-comment", /* nor "this", */
    "build": {"dockerfile": "Dockerfile", "context": "..",
        "args": {"WORD": "${localEnv:WORD:hello}"}, "cacheFrom": "x"},
    "containerEnv": {"GREETING": "it's \\"$5\\""},
    "remoteEnv": {"PATH": "${containerEnv:PATH}:/opt/tool/bin"},
    "onCreateCommand": ["touch", "two words"],
    "postCreateCommand": {"a": "cat /word source > made; touch ~/installed",
        "b": "echo ${containerWorkspaceFolder} > place",},
    "features": {"./tool": {"version": "2"}}, "forwardPorts": [3000,],
}""".replace("\n", "\r\n")


def test_a_devcontainer_is_built_with_its_feature_and_commands(me, world):
    dockerfile = f"FROM {world.musl}\nARG WORD\nRUN <<EOF\n#!/bin/sh\necho $WORD > /word\nEOF\n"
    files = {".devcontainer/devcontainer.json": DEVCONTAINER, ".devcontainer/Dockerfile": dockerfile, "source": "s\n"}
    files[".dockerignore"] = "source"
    files[".devcontainer/tool/devcontainer-feature.json"] = {"id": "tool", "version": "1.0.0"}
    files[".devcontainer/tool/install.sh"] = "#!/bin/sh\necho tool $VERSION >> /word"
    built = me.cli("image build dev", stdin=tar_of(files))
    assert built.ok() and "image: forwardPorts, build.cacheFrom" in built.err
    assert (
        me.ssh("dev:dev", "cat made place 'two words'; rm ~/installed && greet").ok()
        == 'hello\ntool 2\ns\n/workspaces/dev\nit\'s "$5"\n'
    )
    broken = me.cli("image build dev", stdin=tar_of({".devcontainer.json": '{\n// x\n"image": oops}'}))
    assert broken.status == 2 and "line 3" in broken.err


def test_what_the_profile_adds_to_the_path_comes_before_the_images_and_that_before_the_systems(me, world):
    tools = {"image/tool": "image", "image/other": "image", "profile/tool": "profile", "system/other": "system"}
    files = {path: f"#!/bin/sh\necho {origin}\n" for path, origin in tools.items()}
    files["Dockerfile"] = f"FROM {world.musl}\nCOPY . /opt\nCOPY system /bin\nENV PATH=/opt/image:/usr/bin:/bin"
    me.cli("image build paths", stdin=tar_of(files)).ok()
    me.ssh("paths:paths", "echo 'PATH=/opt/profile:$PATH' > ~/.profile").ok()
    assert delegated(me, "--fork paths -- -", stdin="echo $(tool) $(other)")["result"] == "profile image"
    # This /etc/profile drops the image's folders, and does not read the file of hopd's that would bring them back.
    me.ssh("paths", "echo PATH=/usr/bin:/bin | sudo tee /etc/profile").ok()
    assert delegated(me, "--fork paths -- -", stdin="echo $(tool) $(other)")["result"] == "profile image"


def test_a_build_takes_a_repository(me, world):
    recipe = f"git init -q /wrk/repo; cd /wrk/repo; printf 'FROM {world.musl}\\nCOPY version /' > Dockerfile"
    commits = "echo 1 > version; git add .; git commit -qm 1; git tag v1; echo 2 > version; git commit -qam 2"
    me.ssh("maker", f"{recipe}; {commits}").ok()
    me.cli("image build cloned --repo /wrk/repo --ref v1").ok()
    assert me.ssh("cloned:cloned", "cat /version").ok() == "1\n"


def test_a_saved_image_has_the_disk_and_stays_in_its_workspace(me, world):
    me.cli("image pull small", world.musl).ok()
    prepare = "echo kept > ~/file; sudo touch /own; box-guest service add up -- 'echo $WHO > /wrk/up; sleep 600'"
    me.ssh("source.team:small", prepare).ok()
    me.cli("image save source golden").ok()
    me.cli("new copy --image golden --env WHO=copy").ok()
    assert me.ssh("copy", "cat ~/file /own; hostname").ok() == "kept\ncopy\n" and me.box("copy")["workspace"] == "team"
    eventually(lambda: me.ssh("copy", "cat /wrk/up").out == "copy\n", "its service start")
    me.cli("new elsewhere --image golden -w other").refused(4, "workspace team")


def test_an_image_is_its_owners_unless_an_admin_shares_it(me, world):
    other = world.daemon.person("other")
    me.cli("image pull mine", world.musl).ok()
    me.cli("image pull ours --shared", world.musl).ok()
    assert [it["name"] for it in other.json("images") if "shared" in it] == ["ours"]
    assert "no image" in other.ssh("a:mine", "true").err and other.ssh("b:ours", "cat /app/README").ok()
    other.cli("image rm ours").refused(4, "admin")
    refused = other.cli("image pull theirs", world.musl)
    assert refused.status == 1 and "secret set --host" in refused.err
    other.cli("egress set image-builder none").ok()
    other.set_secret("REGISTRY", LOGIN, "--host registry.test")
    assert other.cli("image pull theirs", world.musl).status == 1


def test_a_rebuilt_box_gets_the_image_again(me, world):
    me.cli("image pull again", world.musl).ok()
    script = world.api.script(bash("touch first"), say("One"), bash("cp first second"), say("Two"))
    delegated(me, "--agent --name job --image again", script)
    me.cli("continue job more").ok()
    assert [it["path"] for it in settled(me, "job")[0]["run"]["files"]] == ["first", "second"]
    me.ssh("private.prod:again", "true").ok()
    me.cli("image save private again").ok()
    me.cli("continue job more").refused(4, "another workspace")


def test_an_images_own_dev_gets_a_workdir_that_was_anothers_with_sudo_and_lfs(me, world):
    own = layer(
        member("etc/passwd", b"root:x:0:0::/root:/bin/sh\ndev:x:1001:1001::/home/dev:/bin/sh\n"),
        *(member(name, type=tarfile.DIRTYPE, mode=0o700, uid=65532) for name in ("home/app", "home/app/src")),
    )
    me.cli("image pull own", world.registry.push("own", musl_layer(), own, WorkingDir="/home/app/src")).ok()
    commit = "git init -q; git lfs track a >/dev/null; echo large > a; git add a; git show :a | head -c7"
    assert me.ssh("own:own", f"pwd; id -u; sudo id -u; {commit}").ok().split() == [
        "/home/app/src",
        "1001",
        "0",
        "version",
    ]
    me.ssh("own", "chmod 0 .").ok()
    assert me.ssh("own", "pwd").ok() == "/home/dev\n"


@pytest.mark.parametrize(
    ("command", "status", "phrase"),
    [
        ("image pull base x", 4, "operator's image"),
        ("image pull a/b x", 2, "not a valid image name"),
        ("image pull x 'a b'", 2, "not an image's reference"),
        ("image pull x y --agent-cli claude", 2, "did you mean claude-code?"),
        ("image build x", 2, "not a whole tar"),
        ("image build x --repo https://me:pw@forge.test/app", 2, "--git-only"),
        ("image rm base", 4, "operator's image"),
        ("new x --image docker", 4, "only for VMs"),
    ],
)
def test_bad_input_makes_no_image(me, command, status, phrase):
    refused = me.cli(command)
    assert refused.status == status and phrase in refused.err and "x" not in [it["name"] for it in me.json("images")]


def test_an_image_for_another_processor_is_refused(me, world):
    assert "linux/arm64" in me.cli("image pull arm", world.registry.push("arm", musl_layer(), architecture="arm64")).err


def test_links_devices_and_setuid_files_in_an_image_are_harmless(me, world, tmp_path):
    hostile = layer(
        member("out", type=tarfile.SYMTYPE, linkname=str(tmp_path)),
        member("etc/hosts", type=tarfile.SYMTYPE, linkname=f"{tmp_path}/hosts"),
        member("disk", type=tarfile.BLKTYPE, devmajor=254, mode=0o666),
        member("setuid", b"#!/bin/sh\n", mode=0o4755),
    )
    me.cli("image pull hostile", world.registry.push("hostile", musl_layer(), hostile, WorkingDir="/out/x")).ok()
    assert me.ssh("hostile:hostile", "test -e /disk || echo gone").ok() == "gone\n" and not list(tmp_path.iterdir())
    assert [it.stat().st_uid for it in world.daemon.state.glob("user-images/*/container/root/setuid")] == [FIRST_BOX_ID]


def test_a_small_layer_that_expands_hugely_is_refused(world):
    frugal = world.daemon.person("frugal")
    frugal.set_secret("REGISTRY", LOGIN, "--host registry.test")
    world.me.cli("user quota frugal --disk 100M").ok()
    refused = frugal.cli("image pull bomb", world.registry.push("bomb", layer(member("zeros", bytes(300 << 20)))))
    assert refused.status != 0 and "bomb" not in frugal.cli("images").ok()
    assert frugal.json("whoami")["use"]["disk"] < 120 << 20


@pytest.mark.parametrize("unpack", [unpack_for_containers, write_disk])
def test_a_tar_that_a_box_has_forged_writes_nothing_outside(tmp_path, unpack):
    (outside := tmp_path / "outside").mkdir(mode=0o777)
    outside.chmod(0o777)
    (outside / "secret").write_text("the host's")
    (tar := tmp_path / "root.tar").write_bytes(
        layer(
            member("link", type=tarfile.SYMTYPE, linkname=str(outside)),
            *(member(name, b"x") for name in ("link/planted", "../outside/planted", f"{outside}/planted")),
            member("hard", type=tarfile.LNKTYPE, linkname=f"{outside}/secret"),
            member("disk", type=tarfile.BLKTYPE, devmajor=254),
            member("setuid", b"x", mode=0o4755),
        )
    )
    (target := tmp_path / "target").mkdir()
    with pytest.raises(HopdError, match="could not be unpacked"):
        unpack(tar, target)
    assert [it.name for it in outside.iterdir()] == ["secret"] and list(target.rglob("setuid"))
    assert run("find", target, "-type", "b", "-o", "-user", "root").ok() == ""


@pytest.mark.anyio
async def test_the_sdk_makes_images_and_reads_files_in_a_box_with_no_python(me, world):
    """The blocking client's thread may have been started outside this file's network."""
    async with AsyncHopd(**address(world.daemon, me)) as hopd:
        printed, dockerfile = [], f"FROM {world.musl}\nRUN echo built | sed s/b/B/"
        await hopd.images.pull("pulled", world.musl)
        await hopd.images.build("by-sdk", tar_of({"Dockerfile": dockerfile}), on_output=printed.append)
        async with await hopd.boxes.create(image="by-sdk") as box:
            await box.files.write("note", b"kept")
            assert await box.files.read("note") == b"kept" and b"Built" in b"".join(printed)
            assert (await hopd.images.save(box.name, "saved")).workspace == "default"
        await hopd.images.delete("by-sdk")
        assert {it.name for it in await hopd.images.list()} & {"pulled", "by-sdk", "saved"} == {"pulled", "saved"}


@pytest.mark.anyio
async def test_a_model_makes_images_and_is_told_why_one_failed(me, world):
    async with connected(me, "ssh") as model:
        await model.call("image_pull", name="by-model", reference=world.musl)
        await model.call("box_new", box="modelled", image="by-model")
        await model.call("image_save", box="modelled", name="resaved")
        await model.call("image_rm", name="by-model")
        assert {it["name"] for it in await model.read("hopbox://images")} & {"by-model", "resaved"} == {"resaved"}
        assert "does not exist" in (await model.error("image_build", name="x", repo="/wrk/nosuch"))["detail"]
