"""usage: box-guest image ACTION REQUEST

Run by the daemon, to pull, build or save an image. Its files go to stdout as a tar, and progress to stderr. REQUEST is
JSON, and so is the last line on stderr after a failure.
"""

import fnmatch
import json
import os
import resource
import subprocess
import sys
import tempfile

from box_guest.images.buildah import Buildah
from box_guest.images.devcontainer import Devcontainer
from box_guest.images.export import export
from box_guest.images.features import add_features
from box_guest.images.lifecycle import Lifecycle, initialize
from box_guest.images.users import open_to_the_user, repositories_in_the_home
from box_guest.programs import as_root, program_path
from box_guest.protocol import BOX_GUEST_FOLDER, REGISTRY_USER
from box_guest.protocol.failure import CommandError

_USUAL_FILES = (".devcontainer/devcontainer.json", ".devcontainer.json", "Dockerfile", "Containerfile")


def run(words: list[str]) -> int:
    if len(words) != 2 or words[0] not in ("pull", "build", "save", "login"):
        raise CommandError("image is for the daemon", "use ssh cli@HOST image")
    action = words[0]
    request = json.loads(words[1])
    if action == "login":
        return _give_login(sys.stdin.read().strip())
    if os.getuid() != 0:
        argv = as_root(f"{BOX_GUEST_FOLDER}/box_guest/bin/box-guest", "image", *words)
        os.execv(argv[0], argv)
    # Limit the size of files, since a small layer can expand to a file of any size.
    limit = request.pop("limit")
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    try:
        with tempfile.TemporaryDirectory(dir="/var/tmp", prefix="hopd-image-") as scratch:
            if action == "save":
                export("/", scratch, None)
            elif action == "pull":
                buildah = Buildah(scratch)
                _export_image(buildah, scratch, buildah.pull(**request))
            else:
                _build(Buildah(scratch), scratch, **request)
    except OSError as error:
        return CommandError(f"{error.filename or 'the image'}: {error.strerror}", "", 1).report_to_the_daemon()
    except CommandError as error:
        return error.report_to_the_daemon()
    return 0


def _give_login(server: str) -> int:
    """Prints a registry's login, as a Docker credential helper does.

    The secret in the login is a placeholder, which the daemon replaces with the real one.
    """
    host = server.rpartition("://")[2].partition("/")[0].partition(":")[0]
    for pattern, placeholder in json.loads(os.environ.get("HOPBOX_LOGINS", "{}")).items():
        if fnmatch.fnmatchcase(host, pattern):
            print(json.dumps({"Username": REGISTRY_USER, "Secret": placeholder}))
            return 0
    print("credentials not found in native keychain")  # The helpers' protocol requires these exact words.
    return 1


def _build(buildah: Buildah, scratch: str, project: str, file: str | None, clone: list[str] | None) -> None:
    """Builds a project's image from its Dockerfile or devcontainer.json, and exports it."""
    _fetch_sources(f"{scratch}/{project}.sources", clone)
    file = file or next(filter(os.path.isfile, _USUAL_FILES), None)
    if file is None or not os.path.isfile(file):
        missing = file or "Dockerfile or devcontainer.json"
        raise CommandError(
            f"the project has no {missing}", "name one with --file, from the top of the tar or repository"
        )
    print(f"building from {file}", file=sys.stderr)
    if file.endswith(".json"):
        _build_devcontainer(buildah, scratch, Devcontainer(file, project))
    else:
        _export_image(buildah, scratch, buildah.build(file, "."))


def _export_image(buildah: Buildah, scratch: str, image: str) -> None:
    settings = buildah.settings(image)
    with buildah.copy_of(image) as copy:
        open_to_the_user(copy.root, [settings.workdir])
        export(copy.root, scratch, {"env": settings.env, "workdir": settings.workdir})


def _build_devcontainer(buildah: Buildah, scratch: str, devcontainer: Devcontainer) -> None:
    if devcontainer.editor_keys:
        keys = ", ".join(devcontainer.editor_keys)
        print(f"these keys are for an editor or its host, and do not change the image: {keys}", file=sys.stderr)
    initialize(devcontainer, scratch)
    devcontainer.read_compose_files()
    if devcontainer.image:
        print(f"starting from {devcontainer.image}", file=sys.stderr)
        base = buildah.pull(devcontainer.image)
    else:
        base = buildah.build(*devcontainer.build_words())
    image = add_features(buildah, scratch, devcontainer, base)
    settings = buildah.settings(image)
    with buildah.copy_of(image, devcontainer.compose.host_names if devcontainer.compose else ()) as copy:
        env = Lifecycle(buildah, devcontainer, settings, copy, scratch).create()
        repositories = repositories_in_the_home(copy.root)
        export(copy.root, scratch, {"env": env, "workdir": devcontainer.workspace, "repositories": repositories})


def _fetch_sources(folder: str, clone: list[str] | None) -> None:
    """Puts the project in `folder`, from a clone or from a tar on stdin, and changes to the project's top folder."""
    if clone:
        home, name = os.path.split(folder)
        url, ref, variable = clone
        with open(f"{home}/.gitconfig", "w") as settings:  # A repository in /wrk is not root's own.
            settings.write("[safe]\ndirectory = *\n")
        argv = [f"{BOX_GUEST_FOLDER}/box_guest/bin/clone", url, name, ref, variable]
        if subprocess.run(argv, env=os.environ | {"HOME": home}, stdout=sys.stderr).returncode:
            raise CommandError("the repository could not be cloned", "the lines above say why", 1)
        os.chdir(folder)
        return
    os.mkdir(folder)
    os.chdir(folder)
    packed = f"{folder}.tar"
    with open(packed, "wb") as file:  # tar recognises compression only in a file.
        subprocess.run([program_path("cat")], stdout=file)
    if (
        not os.path.getsize(packed)
        or subprocess.run([program_path("tar"), "--no-same-owner", "-xf", packed]).returncode
    ):
        raise CommandError("stdin is not a whole tar", "git archive HEAD | ssh cli@HOST image build NAME")
    os.unlink(packed)
    # A tar that was made by `tar -c app` has the whole project in one folder.
    names = os.listdir()
    if len(names) == 1 and os.path.isdir(names[0]) and not names[0].startswith("."):
        os.chdir(names[0])
