"""The Dockerfile reference and the dev container specification, with the real buildah and @devcontainers/cli.

What is refused before a build starts is in tests/unit/test_image_sources.py.
"""

import hashlib
import json
import ssl
import tarfile
from http.server import BaseHTTPRequestHandler

import pytest

from tests.support.archives import tar_of
from tests.support.daemon import run
from tests.support.internet import Site, serving
from tests.support.model_api import bash, say
from tests.support.receipts import delegated
from tests.support.registry import (
    DEFAULT_IMAGES_HOST,
    HOST,
    LOGIN,
    daemon_with_a_registry,
    layer,
    member,
    musl_layer,
)
from tests.support.waiting import eventually

pytestmark = pytest.mark.extended
SITE = f"https://{HOST}:8443"


@pytest.fixture(scope="module", params=["container", "vm"])
def world(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("registry")
    options = {"templates": request.getfixturevalue("templates")} if request.param == "vm" else {}
    with daemon_with_a_registry(folder, request.param, **options) as world:
        world.musl = world.registry.push("musl", musl_layer())
        world.site = tmp_path_factory.mktemp("site")
        site = Site(8443, world.site)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(folder / "cert.pem", folder / "key.pem")
        site.socket = context.wrap_socket(site.socket, server_side=True, do_handshake_on_connect=False)
        with serving(site):
            yield world


# The drivers differ only in how the builder stores layers, so one test runs on both.
on_containers = pytest.mark.parametrize("world", ["container"], indirect=True)


def results_in(me, box):
    """Returns the text of each file in a box's /out, by its path there."""
    script = "import json, pathlib; print(json.dumps({str(p)[5:]: p.read_text().strip() for p in FILES}))"
    files = "pathlib.Path('/out').rglob('*') if p.is_file()"
    return json.loads(me.ssh(box, "sudo python3 -", stdin=script.replace("FILES", files)).ok())


DOCKERFILE = r"""# syntax=docker/dockerfile:1
# check=skip=all
ARG BASE=@BASE@
FROM --platform=$BUILDPLATFORM ${BASE} AS first
COPY lib /built
ONBUILD RUN echo triggered > /onbuild

FROM @BASE@ AS unused
RUN false

FROM first
MAINTAINER someone
LABEL a="b c" d=e
EXPOSE 80/udp 443
STOPSIGNAL SIGKILL
HEALTHCHECK --interval=5s --timeout=1s --start-period=1s --start-interval=1s --retries=2 CMD false
HEALTHCHECK NONE
ENTRYPOINT ["false"]
CMD false
VOLUME /out
ARG TARGETARCH FILE=a.tar.gz MODE=750
ENV STEM=${FILE%%.*} REST=${FILE#*.} SWAP=${FILE/tar/zip} SET=${FILE:+set} UNSET=${NONE:-unset} QUOTED="a \$b"
ENV OLD form with spaces
WORKDIR /out
WORKDIR copy
COPY --link lib/a.txt link/
COPY --parents lib/deep/c.txt lib/*.md parents/
COPY --parents lib/./deep/c.txt pivot/
COPY --exclude=*.md --exclude=deep lib exclude/
COPY --exclude=*.md lib/*.* wildcard/
COPY --from=first --exclude=**/*.txt /built stage/
COPY --from=@BASE@ /app/README image
COPY --chown=node:7 --chmod=$MODE ["two words", "owned"]
COPY ignore ignore
COPY <<EXPANDED <<"LITERAL" heredoc/
"$STEM"
EXPANDED
$STEM
RUN --network=none is only text here
LITERAL
WORKDIR /out/add
ADD --link --chown=5:6 --chmod=640 lib/a.txt local
ADD --exclude=*.txt lib exclude/
ADD --keep-git-dir=false packed.tgz unpacked/
ADD --checksum=sha256:@SUM@ @SITE@/remote remote
WORKDIR /out
run echo $TARGETARCH \
# A comment does not end the instruction.
    $(cat /onbuild) $(stat -c %u:%g:%a copy/owned add/local) > shell
RUN ["/bin/sh", "-c", "echo exec form > exec"]
RUN --network=default --security=sandbox \
    --mount=type=cache,id=one,target=/cache,sharing=private,uid=5,gid=6,mode=0700 \
    --mount=type=tmpfs,target=/memory --mount=target=/context,rw \
    --mount=type=bind,from=first,source=/built,target=/stage \
    --mount=type=secret,id=token,env=TOKEN --mount=type=ssh \
    echo cached > /cache/file && touch /memory/gone /context/gone && \
    echo $(stat -c %u:%g:%a /cache) $(cat /context/lib/a.txt /stage/b.md) ${TOKEN-none} > mounts
RUN --network=host --mount=type=cache,id=one,target=/cache,uid=5,gid=6,ro cp /cache/file cache && ! ls /memory/gone
RUN <<-"EOF"
	#!/bin/sed -nf
	w /out/interpreter
	EOF
RUN cat <<ONE > one && cat <<'TWO' > two
#!$STEM
ONE
$STEM
TWO
SHELL ["/bin/env", "FROM_SHELL=yes", "/bin/sh", "-c"]
RUN <<EOF
echo $FROM_SHELL > heredoc
chmod 777 .
sleep 98765 &
EOF
USER node:7
RUN --mount=type=cache,target=/words,uid=1000 <<EOF
#!/bin/sh
echo @WORD@ >> /words/all
echo $(id -u):$(id -g) $(cat /words/all) > user
while grep -qs '9876[5]' /proc/[0-9]*/cmdline; do sleep 1; done
EOF
"""
LIBRARY = {"lib/a.txt": "a", "lib/b.md": "b", "lib/deep/c.txt": "c"}
RESULTS = {
    "copy/link/a.txt": "a",
    "copy/parents/lib/deep/c.txt": "c",
    "copy/parents/lib/b.md": "b",
    "copy/pivot/deep/c.txt": "c",
    "copy/exclude/a.txt": "a",
    "copy/wildcard/a.txt": "a",
    "copy/stage/b.md": "b",
    "copy/image": "the project",
    "copy/owned": "owned",
    "copy/ignore/kept": "kept",
    "copy/heredoc/EXPANDED": '"a"',
    "copy/heredoc/LITERAL": "$STEM\nRUN --network=none is only text here",
    "add/local": "a",
    "add/exclude/b.md": "b",
    "add/exclude/deep/c.txt": "c",
    "add/unpacked/inside": "inside",
    "add/remote": "remote",
    "shell": "amd64 triggered 1000:7:750 5:6:640",
    "exec": "exec form",
    "mounts": "5:6:700 ab none",
    "cache": "cached",
    "interpreter": "",
    "one": "#!a",
    "two": "$STEM",
    "heredoc": "yes",
}


@on_containers
def test_each_instruction_and_flag_does_what_it_does_in_docker(world):
    me = world.me
    (world.site / "remote").write_text("remote")
    pinned = f"{world.musl}:ignored@{world.registry.digest_of('musl')}"
    dockerfile = DOCKERFILE.replace("@BASE@", pinned).replace("@SITE@", SITE)
    dockerfile = dockerfile.replace("@SUM@", hashlib.sha256(b"remote").hexdigest())
    files = {**LIBRARY, "two words": "owned", "packed.tgz": tar_of({"inside": "inside"}, "w:gz")}
    files |= {"ignore/kept": "kept", "ignore/dropped": "", "Dockerfile.dockerignore": "ignore/dropped"}
    files[".dockerignore"] = "ignore/kept"
    for word, cached in (("first", "first"), ("changed", "first changed")):
        me.cli("image build all", stdin=tar_of({**files, "Dockerfile": dockerfile.replace("@WORD@", word)})).ok()
        assert results_in(me, f"{word}:all") == {**RESULTS, "user": f"1000:7 {cached}"}
    shown = me.ssh("first", 'pwd; echo "$STEM|$REST|$SWAP|$SET|$UNSET|$QUOTED|$OLD|$FILE"').ok()
    assert shown == "/out\na|tar.gz|a.zip.gz|set|unset|a $b|form with spaces|\n"


class GitPages(BaseHTTPRequestHandler):
    """Serves fetches of the server's `repository`, by git's own program."""

    def do_GET(self):
        refs = run("git", "upload-pack", "--stateless-rpc", "--advertise-refs", self.server.repository).stdout
        self._answer("advertisement", b"001e# service=git-upload-pack\n0000" + refs)

    def do_POST(self):
        wanted = self.rfile.read(int(self.headers["Content-Length"]))
        self._answer(
            "result", run("git", "upload-pack", "--stateless-rpc", self.server.repository, stdin=wanted).stdout
        )

    def _answer(self, kind, body):
        self.send_response(200)
        self.send_header("Content-Type", f"application/x-git-upload-pack-{kind}")
        self.end_headers()
        self.wfile.write(body)


@on_containers
def test_add_takes_a_folder_of_a_git_branch(world, tmp_path):
    commit = (
        "git init -qb side; mkdir docs; echo page > docs/a; git add .; git -c user.name=a -c user.email=b commit -qm c"
    )
    run("sh", "-ec", commit, cwd=tmp_path).ok()
    forge = Site(8080, tmp_path)
    forge.RequestHandlerClass = GitPages
    forge.repository = tmp_path
    url = f"http://{HOST}:8080/app.git"
    dockerfile = f"FROM scratch\nADD {url}#side:docs /out/part/\nADD {url}#side /out/whole/\n"
    with serving(forge):
        world.me.cli("image build added", stdin=tar_of({"Dockerfile": dockerfile})).ok()
    assert results_in(world.me, "added:added") == {"part/a": "page", "whole/docs/a": "page"}


@on_containers
def test_a_windows_dockerfile_and_a_pinned_pull(world):
    me = world.me
    lines = ("\ufeff# escape=`", f"FROM {world.musl}", "RUN --security=sandbox `", " echo 'a\\b' > /made", "")
    me.cli("image build windows", stdin=tar_of({"Dockerfile": "\r\n".join(lines)})).ok()
    assert me.ssh("windows:windows", "cat /made").ok() == "a\\b\n"

    moved = world.registry.push("moved", musl_layer(), layer(member("version", b"old")))
    digest = world.registry.digest_of("moved")
    world.registry.push("moved", musl_layer(), layer(member("version", b"new")))
    me.cli("image pull pinned", f"{moved}:latest@{digest}").ok()
    assert me.ssh("pinned:pinned", "cat /version").ok() == "old"


@on_containers
@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("RUN --network=none true", "line 2: RUN --network=none is not supported"),
        ("RUN --mount=type=cache,target=/a,odd=1 true", "odd"),
        ("RUN --mount=type=cache,target=/a,mode=0777 true", "uid="),
        ("COPY --odd a /", "--odd"),
        ("ENV A=${B-c}", "${B-c}"),
        ("ODD a", "Unknown instruction"),
        (f"ADD --checksum=sha256:{'0' * 64} {SITE}/ /a", "digest"),
    ],
)
def test_a_dockerfile_fails_at_what_cannot_be_done(world, line, named):
    failed = world.me.cli("image build no", stdin=tar_of({"Dockerfile": f"FROM {world.musl}\n{line}\n", "a": ""}))
    assert failed.status != 0 and named in failed.err


def feature(name, install="", **fields):
    """Returns the files of a feature that notes its turn in /out/order."""
    script = f"#!/bin/sh\nset -e\necho {name} $WORD >> /out/order\n{install}\n"
    options = {"word": {"type": "string", "default": "usual"}}
    described = {"id": name, "version": "1.0.0", "options": options, **fields}
    return {"devcontainer-feature.json": described, "install.sh": script}


def in_folder(folder, files):
    return {f"{folder}/{name}": content for name, content in files.items()}


def image_with_a_user(world, name, metadata, **config):
    """Pushes an image like those made for dev containers. Its user has a tool in the home, as rustup leaves one."""
    accounts = (
        b"root:x:0:0::/root:/bin/sh\nnode:x:1000:1000::/home/node:/bin/sh\ncode:x:1001:1002::/home/code:/bin/sh\n"
    )
    own = {"uid": 1001, "gid": 1002}
    folders = ("", "/.cargo", "/.cargo/bin", "/sdk", "/sdk/.git")
    files = layer(
        member("etc/passwd", accounts),
        member("etc/group", b"root:x:0:\nstaff:x:50:node,code\ncode:x:1002:\n"),
        member("etc/profile", b"PATH=/bin\n"),
        member("out", type=tarfile.DIRTYPE, mode=0o777),
        *(member(f"home/code{folder}", type=tarfile.DIRTYPE, mode=0o700, **own) for folder in folders),
        member("home/code/.profile", b'export PATH="$HOME/.cargo/bin:$PATH" FROM_PROFILE=yes\n', **own),
        member("home/code/.cargo/version", b"cargo 1\n", mode=0o600, **own),
        member("home/code/.cargo/bin/cargo", b"#!/bin/sh\ncat $HOME/.cargo/version /home/code/.cargo/version\n", **own),
    )
    labels = {"devcontainer.metadata": json.dumps(metadata)}
    return world.registry.push(name, musl_layer(), files, Labels=labels, Env=["PATH=/opt/tool/bin:/bin"], **config)


def test_a_dev_container_has_its_features_its_user_and_its_commands(world):
    me = world.me
    label = [
        {"id": "baked", "capAdd": ["SYS_PTRACE"], "init": True, "onCreateCommand": "echo label >> /out/commands"},
        {"remoteUser": "code", "containerEnv": {"GREETING": "hello", "LAST": "label"}, "remoteEnv": {"GONE": "1"}},
    ]
    needed = world.registry.push_feature("features/needed", tar_of(feature("needed")))
    install = "echo $_REMOTE_USER $_REMOTE_USER_HOME $_CONTAINER_USER $(id -u) > /out/users"
    published = feature(
        "published",
        install,
        dependsOn={needed: {"word": "asked"}},
        containerEnv={"PATH": "/opt/published:${PATH}"},
        onCreateCommand="echo \"feature $LAST\" \\\\ '$x' >> /out/commands",
        entrypoint="echo entrypoint $(id -u) > /out/started; chmod 666 /out/started",
        mounts=[{"source": "cache-${devcontainerId}", "target": "/volume", "type": "volume"}],
    )
    published = world.registry.push_feature("features/published", tar_of(published))
    packed = feature("packed", installsAfter=[published.removesuffix(":1")])
    (world.site / "devcontainer-feature-packed.tgz").write_bytes(tar_of(packed, "w:gz"))
    config = {
        "image": image_with_a_user(world, "code", label),
        "features": {
            f"{SITE}/devcontainer-feature-packed.tgz": {},
            published: {"word": "${localEnv:ANTHROPIC_API_KEY:no}${localEnv:REGISTRY:secret}"},
            "./zebra": {"word": "chosen"},
        },
        "overrideFeatureInstallOrder": ["./zebra"],
        "containerEnv": {"LAST": "file"},
        "remoteEnv": {"GONE": None, "LINES": "one\n${containerEnv:LAST}"},
        "workspaceFolder": "/workspaces/shop/web",
        "runArgs": ["--cap-add=SYS_PTRACE", "--security-opt", "seccomp=unconfined"],
        "initializeCommand": "echo initialized > ${localWorkspaceFolder}/web/.env",
        "onCreateCommand": "echo $(id -u) $(id -G) $HOME $PWD $FROM_PROFILE $(cargo) $(greet) $(cat .env) > /out/login",
        "updateContentCommand": ["cp", "../.git/HEAD", "/out/head"],
        "postCreateCommand": {
            "waits": "until cat /volume/signal; do sleep 1; done; echo file >> /out/commands",
            "signals": "touch /volume/signal; echo 'export LATER=yes' >> ~/.profile; sleep 9999 &",
        },
        "postStartCommand": "echo start $(id -u) $PWD >> /out/started",
        "postAttachCommand": "echo attach >> /out/started",
    }
    files = {".devcontainer/devcontainer.json": config, **in_folder(".devcontainer/zebra", feature("zebra"))}
    commit = "mkdir /wrk/shop; cd /wrk/shop; tar -x; git init -qb trunk; git add .; git commit -qm first"
    me.ssh("maker", commit, stdin=tar_of({**files, "web/page": "", ".gitignore": ".env"})).ok()
    me.cli("image build shop --repo /wrk/shop").ok()

    eventually(lambda: "attach" in results_in(me, "shop:shop").get("started", ""), "the start commands run")
    assert results_in(me, "shop") == {
        "order": "zebra chosen\nneeded asked\npublished nosecret\npacked usual",
        "users": "code /home/code root 0",
        "commands": "label\nfeature file \\ $x\nfile",
        "login": "1001 1002 50 /home/code /workspaces/shop/web yes cargo 1 cargo 1 hello initialized",
        "head": "ref: refs/heads/trunk",
        "started": "entrypoint 0\nstart 1001 /workspaces/shop/web\nattach",
    }
    shown = me.ssh("shop", 'echo $(id -u) $PWD $(cargo) $(greet) $LATER ${GONE-gone} "$LINES"; git status --short').ok()
    assert shown == "1001 /workspaces/shop/web cargo 1 cargo 1 hello yes gone one\nfile\n"
    assert "50" in me.ssh("shop", "id -G").ok().split()
    assert "/home/code/.cargo/bin:/opt/published:/opt/tool/bin:/bin" in me.ssh("shop", "echo $PATH").ok()


@on_containers
def test_a_task_works_in_the_project_with_the_tools_of_the_images_user(world):
    config = {"image": image_with_a_user(world, "own-user", [], User="code")}
    world.me.cli("image build tasks", stdin=tar_of({".devcontainer.json": config})).ok()
    script = world.api.script(bash("echo $PWD $(cargo) > seen"), say("Done"))
    box = delegated(world.me, "--agent --image tasks", script)
    assert "+/workspaces/tasks cargo 1 cargo 1" in world.me.cli("diff", box["name"]).ok()


@on_containers
def test_a_file_with_no_image_gets_the_default_and_roots_tools_reach_the_user(world):
    me = world.me
    world.registry.push("devcontainers/base", musl_layer(), tag="ubuntu")
    me.set_secret("DEFAULT_REGISTRY", LOGIN, "--host", DEFAULT_IMAGES_HOST)
    install = (
        "mkdir -m 700 ~/.nvm; echo 'id -u' > ~/.nvm/uid; chmod 700 ~/.nvm/uid; echo 'PATH=~/.nvm:$PATH' > ~/.profile"
    )
    config = {"postCreateCommand": install, "postStartCommand": "uid > started"}
    me.cli("image build bare", stdin=tar_of({".devcontainer.json": config})).ok()
    assert me.ssh("bare:bare", "uid; touch ~/.nvm/new /root/.nvm/new").ok() == "1000\n"
    eventually(lambda: me.ssh("bare", "cat started; stat -c %u started").out == "0\n1000\n", "the start command run")


@on_containers
@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"features": {"./inner": {}}}, "the feature ./inner: privileged is not supported"),
        ({"features": {"./broken": {}}}, 'Feature "./broken"'),
        ({"features": {f"{HOST}/features/nosuch:1": {}}}, "features/nosuch:1"),
        ({"remoteUser": "nobody"}, "remoteUser is 'nobody'"),
        ({"onCreateCommand": {"bad": "exit 3", "good": "true"}}, "onCreateCommand of .devcontainer/devcontainer.json"),
        ({"onCreateCommand": "echo exit > ~/.profile"}, "userEnvProbe"),
    ],
)
def test_a_dev_container_fails_at_what_cannot_be_done(world, fields, named):
    files = {".devcontainer/devcontainer.json": {"image": image_with_a_user(world, "plain", []), **fields}}
    files |= in_folder(".devcontainer/inner", feature("inner", privileged=True))
    files |= in_folder(".devcontainer/broken", feature("broken", "false"))
    failed = world.me.cli("image build no", stdin=tar_of(files))
    assert failed.status != 0 and named in failed.err
    assert "no" not in [image["name"] for image in world.me.json("images")]


COMPOSE = """services:
  app:
    build: {{context: .}}
    user: code
    command: sh -c 'echo $$DATABASE > /out/command; sleep 9999'
    environment: {{DATABASE: "http://store:8000/$$file"}}
    volumes: ["../..:/workspaces:cached"]
    depends_on: [db]
  db:
    image: {server}
    volumes: ["../seed:/www/seed", "data:/data"]
    networks: {{default: {{aliases: [store]}}}}
    depends_on: {{first: {{condition: service_completed_successfully}}}}
  first:
    image: {server}
    entrypoint: [sh, -c, "sleep 1; echo seeded > /project/seed"]
    volumes: ["..:/project"]
  queue:
    image: {server}
    user: node
    command: sh -c 'sleep 1; mkdir -p /dev/shm/q; id -u > /dev/shm/q/user; exec busybox httpd -f -p 8001 -h /dev/shm/q'
    healthcheck: {{test: "busybox wget -qO- localhost:8001/user"}}
  left-out:
    image: {server}
    privileged: true
volumes: {{data: null}}
"""
VISIT = b"#!/bin/sh\necho; echo visit >> /data/visits; grep -c . /data/visits\n"


def test_a_compose_project_is_ready_for_the_create_commands_and_for_a_check(world):
    me = world.me
    command = ["sh", "-c", "sleep 1; exec busybox httpd -f -p 8000 -h /www"]
    files = layer(member("www/cgi-bin/visit", VISIT))
    server = world.registry.push("server", musl_layer(), files, Cmd=command, ExposedPorts={"8000/tcp": {}})
    get = "busybox wget -qO-"
    config = {
        "dockerComposeFile": ["compose.yaml"],
        "service": "app",
        "runServices": ["queue"],
        "workspaceFolder": "/workspaces/${localWorkspaceFolderBasename}",
        "postCreateCommand": f"{get} db:8000/seed db:8000/cgi-bin/visit > /out/created",
    }
    project = {
        "devcontainer.json": config,
        "compose.yaml": COMPOSE.format(server=server),
        "Dockerfile": f"FROM {image_with_a_user(world, 'composed', [])}",
    }
    me.cli("image build composed", stdin=tar_of({**in_folder(".devcontainer", project), "seed": ""})).ok()
    task = f"echo $PWD $(id -u) $({get} store:8000/cgi-bin/visit localhost:8001/user)"
    check = f"'test $({get} db:8000/cgi-bin/visit) = 2'"
    box = delegated(me, "--name composed --keep --image composed --check", check, "-", stdin=task)
    assert (box["status"], box["result"]) == ("done", "/workspaces/composed 1001 2 1000")
    eventually(lambda: "command" in results_in(me, "composed"), "the main service's command run")
    assert results_in(me, "composed") == {"created": "seeded\n1", "command": "http://store:8000/$file"}


@on_containers
@pytest.mark.parametrize(
    ("app", "db", "named"),
    [
        ({"devices": ["/dev/kvm"]}, {}, "the Compose service app: devices is not supported"),
        ({"volumes": ["/var/run/docker.sock:/var/run/docker.sock"]}, {}, "volumes /var/run/docker.sock"),
        ({"volumes": ["data:/a"]}, {"volumes": ["data:/b"]}, "sharing the volume data"),
        ({}, {"cap_add": ["NET_ADMIN"]}, "NET_ADMIN"),
        ({}, {"command": "sh -c 'exit 3'", "healthcheck": {"test": "false"}}, "db exited with 3"),
        ({"depends_on": ["nosuch"]}, {}, "nosuch"),
    ],
)
def test_a_compose_project_fails_at_what_cannot_be_done(world, app, db, named):
    services = {"app": {"image": world.musl, **app}, "db": {"image": world.musl, **db}}
    files = {
        ".devcontainer.json": {"dockerComposeFile": "compose.yaml", "service": "app"},
        "compose.yaml": {"services": services, "volumes": {"data": None}},
    }
    failed = world.me.cli("image build no", stdin=tar_of(files))
    assert failed.status != 0 and named in failed.err


@on_containers
def test_a_projects_image_is_built_again_when_its_dev_container_changes(world):
    me = world.me

    def commit(version):
        config = {"image": world.musl, "containerEnv": {"VERSION": version}}
        script = "mkdir -p /wrk/own; cd /wrk/own; tar -x; git init -q; git add .; git commit -qm next"
        me.ssh("maker", script, stdin=tar_of({".devcontainer/devcontainer.json": config})).ok()

    commit("first")
    me.cli("project set own", stdin='repo = "/wrk/own"\ndevcontainer = true\nsetup = "echo $VERSION > ~/made"').ok()
    assert delegated(me, "--project own -", stdin="echo $VERSION $(cat ~/made)")["result"] == "first first"
    commit("second")
    assert delegated(me, "--project own -", stdin="echo $VERSION $(cat ~/made)")["result"] == "second second"
