"""What hopd refuses in a Dockerfile or a devcontainer.json, and where it puts the project."""

import json

import pytest

from box_guest.images import dockerfile
from box_guest.images.devcontainer import Devcontainer
from box_guest.protocol.failure import CommandError


@pytest.fixture
def adapt(tmp_path):
    def adapt(text):
        (tmp_path / "Dockerfile").write_text(text)
        return dockerfile.adapt(str(tmp_path / "Dockerfile"), str(tmp_path))

    return adapt


@pytest.fixture
def read(tmp_path):
    def read(fields):
        (tmp_path / "devcontainer.json").write_text(json.dumps({"image": "a", **fields}))
        return Devcontainer(str(tmp_path / "devcontainer.json"), "app")

    return read


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("FROM a\nrun \\\n# comment\n  --network='none' b", "line 2: RUN --network=none"),
        ("ONBUILD RUN --security=insecure a", "RUN --security=insecure"),
        ("RUN --device=vendor.com/gpu a", "RUN --device"),
        ("RUN --mount=type=secret,id=a,required b", "type=secret,required"),
        ("RUN --mount=type=ssh,required=true b", "type=ssh,required"),
        ("RUN --mount=type=tmpfs,target=/a,size=1m b", "type=tmpfs,size"),
        ("COPY --chmod=u+x a b", "COPY --chmod=u+x"),
        ("ADD --keep-git-dir=true https://forge.test/a.git b", "ADD --keep-git-dir"),
        ("ADD --unpack=false a.tar b", "ADD --unpack"),
        ("# syntax = someone/frontend\nFROM a", "syntax=someone/frontend"),
        ("RUN <<EOF\nnever ends", "<<EOF has no end"),
        pytest.param("#" * (4 * 1024 * 1024 + 1), "over 4 MiB", id="huge"),
    ],
)
def test_a_dockerfile_is_refused_by_the_name_of_what_is_not_supported(adapt, text, named):
    with pytest.raises(CommandError) as refusal:
        adapt(text)
    assert named in refusal.value.message


@pytest.mark.parametrize(
    "text",
    [
        "# syntax=docker.io/docker/dockerfile:1.7-labs\nFROM a\n# syntax=only/a-comment\n",
        "RUN docker run --network=none a\n# RUN --network=none a\n",
        "RUN echo '<<EOF' \"a <<B\" $((1 << 2)) $((1<<2)) && cat <<<word\n",
        "RUN python3 <<EOF\n#!/bin/sh\nEOF\nCOPY <<EOF /script\n#!/bin/sh\nEOF\n",
        "ENV A=\\\nRUN --network=none\n",
    ],
)
def test_what_only_looks_like_a_flag_or_a_script_is_left_alone(adapt, text):
    assert adapt(text) == text


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"dockerComposeFile": "a"}, "a service"),
        ({"dockerComposeFile": "a", "service": "b", "image": "c"}, "image beside dockerComposeFile"),
        ({"postcreateCommand": "a"}, "postcreateCommand"),
        ({"build": {"dockerfile": "a", "ssh": "b"}}, "build.ssh"),
        ({"build": {"dockerfile": "a", "options": ["--secret=id=a"]}}, "build.options --secret"),
        ({"build": {"context": ".."}}, "no build.dockerfile"),
        ({"runArgs": ["--init", "--gpus", "all", "--name", "a"]}, "runArgs --gpus all is"),
        ({"privileged": True}, "privileged"),
        ({"capAdd": ["SYS_PTRACE", "NET_ADMIN"]}, "capAdd NET_ADMIN"),
        ({"securityOpt": ["no-new-privileges"]}, "securityOpt no-new-privileges"),
        ({"mounts": ["source=${localEnv:HOME}/.ssh,target=/a,type=bind"]}, "mounts source="),
        ({"workspaceMount": "source=${localWorkspaceFolder}/..,target=/a,type=bind"}, "workspaceMount"),
        ({"workspaceFolder": "/"}, "workspaceFolder"),
        ({"overrideCommand": False}, "overrideCommand"),
        ({"hostRequirements": {"gpu": True}}, "hostRequirements.gpu"),
        ({"userEnvProbe": "login"}, "userEnvProbe"),
        ({"features": ["a"]}, "features must be an object"),
        ({"remoteEnv": {"A": "\0"}}, "a character"),
    ],
)
def test_a_devcontainer_is_refused_by_the_name_of_what_is_not_supported(read, fields, named):
    with pytest.raises(CommandError) as refusal:
        read(fields)
    assert named in refusal.value.message


@pytest.mark.parametrize("label", ["{", "[1]", '{"privileged": true}'])
def test_an_images_label_is_held_to_the_same_rules(read, label):
    with pytest.raises(CommandError, match="the image's label"):
        read({}).entries({"devcontainer.metadata": label})


@pytest.mark.parametrize(
    ("fields", "clone", "workspace"),
    [
        ({}, "/workspaces/app", "/workspaces/app"),
        ({"workspaceFolder": "/src/${localWorkspaceFolderBasename}"}, "/src/app", "/src/app"),
        ({"workspaceFolder": "/workspaces/shop/web"}, "/workspaces/shop", "/workspaces/shop/web"),
        ({"workspaceMount": "src=${localWorkspaceFolder},dst=/a,type=bind", "workspaceFolder": "/a/b"}, "/a", "/a/b"),
    ],
)
def test_the_project_is_where_the_file_expects_it(read, fields, clone, workspace):
    devcontainer = read(fields)
    assert (devcontainer.clone, devcontainer.workspace) == (clone, workspace)
