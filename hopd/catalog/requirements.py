"""What a build needs of the host. All of it is checked first, since a build takes minutes."""

import os
import platform
import shutil
import subprocess
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from hopd.catalog.recipes import Recipe, tools_recipe
from hopd.core.errors import UnavailableError
from hopd.core.sizes import format_size
from hopd.system.confinement_check import apparmor_restricts_user_namespaces, fix_for_user_namespaces
from hopd.system.programs import find_program

KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
# Debian signs a release with its own key and with that of the release before.
_SIGNERS = {"trixie": ("trixie", "bookworm")}


def unpacking_folder() -> Path:
    """Returns the folder in which mmdebstrap installs Debian.

    In a build without root, other user ids must reach the folder, so it cannot be under a home. The default is not
    /tmp, which on Debian 13 is a small tmpfs.
    """
    return Path(os.environ.get("TMPDIR") or "/var/tmp").absolute()


def check_can_build(recipes: Sequence[Recipe], image_dir: Path) -> None:
    if platform.machine() != "x86_64":
        raise UnavailableError(f"images are for x86-64 and this host is {platform.machine()}", "use an x86-64 host")
    programs = ["mmdebstrap", "mke2fs", "tar"]
    if os.geteuid() != 0:
        programs += ["fakeroot", "newuidmap"]
    for program in programs:
        find_program(program)
    for recipe in recipes:
        _check_keyring(recipe.suite)
    if os.geteuid() != 0:
        _check_user_namespaces()
    _check_disk_space(recipes, image_dir)


def _check_keyring(suite: str) -> None:
    if not KEYRING.exists():
        hint = "sudo apt-get install --no-remove debian-archive-keyring"
        raise UnavailableError("Debian's signing keys are not installed", hint)
    if suite not in _SIGNERS:
        return
    # Each key's name is in the file as plain text, and ends as in "(13/trixie)".
    keyring = KEYRING.read_bytes()
    if not any(f"/{signer})".encode() in keyring for signer in _SIGNERS[suite]):
        raise UnavailableError(
            f"{KEYRING} is too old to verify Debian {suite}",
            f"fetch {suite}'s debian-archive-keyring package from a Debian mirror, and install it with sudo dpkg -i",
        )


def _check_user_namespaces() -> None:
    argv = [find_program("mmdebstrap"), "--unshare-helper", "true"]
    trial = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", cwd="/")
    if trial.returncode == 0:
        return
    fix = "give this user a range of ids: sudo usermod --add-subuids 200000-265535 --add-subgids 200000-265535 $USER"
    if apparmor_restricts_user_namespaces() and "sub" not in trial.stderr:
        fix = "AppArmor restricts user namespaces, so build as root: sudo hopd catalog build --image-dir FOLDER"
    cause = " ".join(trial.stderr.split())[:300]
    raise UnavailableError(f"a build cannot make a user namespace ({cause})", fix_for_user_namespaces() or fix)


def _check_disk_space(recipes: Sequence[Recipe], image_dir: Path) -> None:
    """Raises UnavailableError unless the unpacking folder and the image folder are usable and have enough room.

    A build holds two copies of its files at once. At first one is in the unpacking folder and one is beside the
    images, and later both are beside the images. The tools, which are smaller, may be unpacked meanwhile.
    """
    sizes = [_size_of(recipe) for recipe in recipes]
    largest = max(sizes, default=0)
    unpacking = unpacking_folder()
    # The image folder may not exist yet, so its nearest existing parent stands for it.
    images = next(path for path in (image_dir, *image_dir.parents) if path.exists())
    hints = {unpacking: "set TMPDIR to another folder", images: "choose another --image-dir"}
    for folder, hint in hints.items():
        if not os.access(folder, os.W_OK):
            raise UnavailableError(f"a build cannot write to {folder}", hint)
    if os.statvfs(unpacking).f_flag & os.ST_NOEXEC:
        raise UnavailableError(f"a build runs programs in {unpacking}, which is mounted noexec", hints[unpacking])
    # The two may be the same folder, and then their needs add up.
    needs: Counter[Path] = Counter({unpacking: largest + _size_of(tools_recipe()) // 2}) + Counter(
        {images: sum(sizes) + largest * 3 // 2}
    )
    for folder, need in needs.items():
        free = shutil.disk_usage(folder).free
        if free < need:
            raise UnavailableError(
                f"the build needs {format_size(need)} in {folder}, which has {format_size(free)} free",
                f"free some space, or {hints[folder]}",
            )


def _size_of(recipe: Recipe) -> int:
    """Estimates the bytes that a build of the recipe takes.

    Each figure is a little more than the built-in images take: Debian alone, or with Node, a compiler and an agent.
    """
    mebibytes = 1600 if recipe.conda.packages or recipe.npm else 700
    return mebibytes << 20
