"""Users' images, the tools disk and Docker, in VMs."""

import pytest

from tests.support.archives import tar_of
from tests.support.model_api import bash, say
from tests.support.registry import HOST, daemon_with_a_registry, musl_layer
from tests.support.scenarios import any_image_is_a_box, owner_gets_in_whatever_is_removed
from tests.support.waiting import eventually
from tests.support.web import fetch

pytestmark = pytest.mark.extended

COMPOSE = """services:
  web:
    image: {image}
    command: /bin/busybox httpd -f -p 80 -h /app
    ports: ["8080:80"]
"""


@pytest.fixture(scope="module")
def world(tmp_path_factory, templates):
    with daemon_with_a_registry(tmp_path_factory.mktemp("registry"), "vm", templates=templates) as it:
        yield it


def test_a_musl_image_with_no_python_git_sudo_or_bash_is_a_box(world):
    any_image_is_a_box(world)
    dockerfile = f"FROM {HOST}/alpine\nRUN echo built > /made"
    assert "unpacking the image" in world.me.cli("image build built", stdin=tar_of({"Dockerfile": dockerfile})).err


def test_the_owner_gets_in_whatever_is_removed(world):
    owner_gets_in_whatever_is_removed(world.me)


def test_containers_go_through_the_policy_and_outlive_a_suspend_and_a_fork(world):
    me, image = world.me, world.registry.push("web", musl_layer())
    login = f"echo $REGISTRY | docker login {HOST} -u hopd-login --password-stdin"
    me.ssh(
        "dock:docker", f"cat > compose.yaml; {login} && docker compose up -d", stdin=COMPOSE.format(image=image)
    ).ok()
    url, token = me.json("expose dock 8080")["url"], {"Authorization": f"Bearer {me.json('token new any')['token']}"}
    eventually(lambda: fetch(f"{url}/README", headers=token).text == "the project\n", "the container serve")

    def get(target):
        return me.ssh("dock", f"docker compose exec web /bin/busybox wget -qO- {target}")

    assert get("web/README").ok() == "the project\n" and "400 Bad Request" in get(f"http://{HOST}:443").err
    me.cli("egress set dock none").ok()
    assert "400" not in get(f"http://{HOST}:443").err
    assert "refused" in {it["outcome"] for it in me.json("egress show dock")["hosts"]}
    me.cli("suspend dock").ok()
    me.cli("fork dock twin").ok()
    assert [me.ssh(box, "curl -s localhost:8080/README").ok() for box in ("dock", "twin")] == ["the project\n"] * 2
    me.cli("rm --purge twin").ok()
    me.ssh("dock", "sudo kill -KILL $(cat /run/docker.pid) && docker ps").ok()  # It leaves its socket behind.


def test_a_vm_is_given_an_agent_that_its_image_lacks(world):
    world.me.set_secret("OPENAI_API_KEY", "sk-proj-made-up")
    script = world.api.script(bash("echo $((6 * 7))"), say("Worked it out"))
    assert "Worked it out" in world.me.ssh("plain", "box-guest agent --agent-cli codex", script).ok()
    assert "42" in script.requests[-1].text
