"""A real OCI registry, as https://registry.test, and small images to put in it."""

import gzip
import hashlib
import io
import json
import ssl
import tarfile
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import httpx2

from tests.support.daemon import IMAGE_DIR, daemon_at_work, run, running
from tests.support.internet import PUBLIC, own_network, with_hosts
from tests.support.model_api import ModelApi
from tests.support.waiting import eventually

HOST, LOGIN = "registry.test", "me:made-up-password"
DEFAULT_IMAGES_HOST = "mcr.microsoft.com"
"""The registry answers to this name too, since a devcontainer.json with no image starts from one there."""
_LOGINS = "me:$2b$04$r7XsHtGwqE0kT4e1XiGZou7VMvFP3ffEeD3vVxVpgvTd.ZSxHSRJS\n"
_OCI = "application/vnd.oci.image"


def member(name, content=b"", **fields):
    info = tarfile.TarInfo(name)
    for key, value in {"size": len(content), "mode": 0o755, **fields}.items():
        setattr(info, key, value)
    return info, content


def layer(*members):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        for info, content in members:
            archive.addfile(info, io.BytesIO(content))
    return packed.getvalue()


def musl_layer():
    """As Alpine's images are: busybox, no glibc, and a user that has the id 1000."""
    programs = ("sh", "cat", "echo", "ls", "id", "sleep", "grep", "touch", "mkdir", "sed", "tar", "find")
    programs += ("chmod", "cp", "cut", "env", "rm", "stat")
    return layer(
        member("bin/busybox", (IMAGE_DIR / "tools/current/boot/busybox").read_bytes()),
        *(member(f"bin/{name}", type=tarfile.SYMTYPE, linkname="busybox") for name in programs),
        member("lib/ld-musl-x86_64.so.1", Path("/lib/ld-musl-x86_64.so.1").read_bytes()),
        member("etc/passwd", b"root:x:0:0::/root:/bin/sh\nnode:x:1000:1000::/home/node:/bin/sh\n"),
        member("etc/profile", b"PATH=/bin\nfor it in /etc/profile.d/*.sh; do . $it; done\n"),
        member("opt/tool/bin/greet", b"#!/bin/sh\necho $GREETING\n"),
        member("app/README", b"the project\n", mode=0o644),
    )


class Registry:
    def __init__(self, folder):
        self.certificate = folder / "cert.pem"
        names = ("-subj", f"/CN={HOST}", "-addext", f"subjectAltName=DNS:{HOST},DNS:{DEFAULT_IMAGES_HOST},IP:{PUBLIC}")
        run("openssl", "req", "-x509", "-noenc", "-keyout", "key.pem", "-out", "cert.pem", *names, cwd=folder).ok()
        (folder / "logins").write_text(_LOGINS)
        settings = {
            "version": 0.1,
            "storage": {"filesystem": {"rootdirectory": str(folder / "registry")}},
            "http": {"addr": ":443", "relativeurls": True, "tls": {"certificate": "cert.pem", "key": "key.pem"}},
            "auth": {"htpasswd": {"realm": HOST, "path": "logins"}},
        }
        (folder / "registry.yml").write_text(json.dumps(settings))

    def request(self, method, path, **options):
        trust, login = ssl.create_default_context(cafile=self.certificate), tuple(LOGIN.split(":"))
        with httpx2.Client(verify=trust, auth=login, trust_env=False, timeout=300) as client:
            return client.request(method, f"https://{PUBLIC}{path}", **options).raise_for_status()

    def _upload(self, name, kind, content):
        place, digest = self.request("POST", f"/v2/{name}/blobs/uploads/").headers["location"], _digest(content)
        self.request("PUT", f"{place}&digest={digest}", content=content)
        return {"mediaType": kind, "digest": digest, "size": len(content)}

    def push(self, name, *layers, architecture="amd64", tag="latest", **config):
        """Returns its reference."""
        root = {"type": "layers", "diff_ids": [_digest(it) for it in layers]}
        history = [{"created": "2026-01-01T00:00:00Z", "created_by": f"a test of {name}"}] * len(layers)
        fields = {"architecture": architecture, "os": "linux", "config": config, "rootfs": root, "history": history}
        described = json.dumps(fields)
        manifest = {
            "schemaVersion": 2,
            "config": self._upload(name, f"{_OCI}.config.v1+json", described.encode()),
            "layers": [self._upload(name, f"{_OCI}.layer.v1.tar+gzip", gzip.compress(it, 1)) for it in layers],
        }
        self._tag(name, tag, manifest)
        return f"{HOST}/{name}"

    def push_feature(self, name, tar):
        """Publishes a dev container feature as version 1, and returns its reference."""
        manifest = {
            "schemaVersion": 2,
            "config": self._upload(name, "application/vnd.devcontainers", b"{}"),
            "layers": [self._upload(name, "application/vnd.devcontainers.layer.v1+tar", tar)],
        }
        for tag in ("1", "latest"):
            self._tag(name, tag, manifest)
        return f"{HOST}/{name}:1"

    def digest_of(self, name):
        accepted = {"Accept": f"{_OCI}.manifest.v1+json"}
        return self.request("HEAD", f"/v2/{name}/manifests/latest", headers=accepted).headers["docker-content-digest"]

    def _tag(self, name, tag, manifest):
        kind = {"Content-Type": f"{_OCI}.manifest.v1+json"}
        self.request("PUT", f"/v2/{name}/manifests/{tag}", content=json.dumps(manifest), headers=kind)


def _digest(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


@contextmanager
def registry(folder):
    """Start it in a network of the test's own."""
    it = Registry(folder)

    def is_up():
        with suppress(httpx2.TransportError):
            return it.request("GET", "/v2/")

    with open(folder / "log", "wb") as log:
        with running("docker-registry", "serve", "registry.yml", cwd=folder, stdout=log, stderr=log):
            eventually(is_up, "the registry start")
            yield it


@contextmanager
def daemon_with_a_registry(folder, driver, **options):
    """Yields them, the scripted API, and a user who can log in to both."""
    (folder / "hosts").write_text(f"{PUBLIC} {HOST} {DEFAULT_IMAGES_HOST}\n127.0.0.1 localhost\n")
    with own_network(), registry(folder) as it, ModelApi() as api:
        flags = ("--driver", driver, "--egress", "open", "--box-ca-file", it.certificate)
        with daemon_at_work(api.url, *flags, command=with_hosts(folder / "hosts"), **options) as daemon:
            me = daemon.start().person("alice", "--admin")
            me.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
            me.set_secret("REGISTRY", LOGIN, "--host", HOST)
            yield SimpleNamespace(daemon=daemon, registry=it, api=api, me=me)
