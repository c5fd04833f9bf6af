"""Builds a recipe: Debian by mmdebstrap, the rest staged on the host, and the whole written as an ext4 disk.

Every download runs on the host, under its own proxy, mirror and CA settings, so none of those enter the image.
"""

import fcntl
import os
import secrets
import shlex
import shutil
import subprocess
import tarfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from box_guest.agents.manifests import AGENTS, DEFAULT_AGENT
from hopd.catalog import apt, conda, npm
from hopd.catalog.builds import Catalog
from hopd.catalog.recipes import FINISH_SCRIPT, TOOLS, TOOLS_SCRIPT, Npm, Recipe, tools_recipe
from hopd.catalog.requirements import KEYRING, check_can_build, unpacking_folder
from hopd.catalog.unpacking import DISK_SIZE
from hopd.core.errors import HopdError
from hopd.system.files import sync
from hopd.system.programs import find_program

_FETCH_BOOT_PACKAGES = """
export APT_CONFIG="$MMDEBSTRAP_APT_CONFIG"
mkdir "$1/tmp/debs" && cd "$1/tmp/debs" &&
apt-get -o APT::Sandbox::User=root download busybox-static \
    "$(apt-cache depends linux-image-cloud-amd64 | awk '/Depends/ { print $2; exit }')"
"""
_WRITE_DISK = """
mkdir root && tar -xpf root.tar --numeric-owner --exclude='./dev/*' -C root && rm root.tar &&
"$1" -q -t ext4 -L root -m 1 -E root_owner=0:0 -d root image/root.ext4 "$2"
"""
# This script writes the tools' disks: one with no agent, and one with the default agent. Its arguments are mke2fs, and
# that agent's name and command.
_WRITE_TOOLS = """
mke2fs=$1
write() { "$mke2fs" -q -t ext4 -O ^has_journal -L tools -m 0 -E root_owner=0:0 -d root "$1/root.ext4" 2G; }
tar -xpf tools.tar --numeric-owner --strip-components=1 && write image &&
mkdir "image/$2" && ln -s ../boot "image/$2/boot" && mv "agents/$3" root/agent && write "image/$2"
"""


@dataclass(frozen=True)
class Mirrors:
    debian: str | None = None
    conda: str | None = None


def build(
    catalog: Catalog,
    recipe: Recipe,
    mirrors: Mirrors,
    say: Callable[[str], None],
    force: bool = False,
    wait_for_tools: Callable[[], object] = lambda: None,
) -> bool:
    """Makes the recipe's current build, and returns False if that was there already.

    The tools may be built meanwhile. `wait_for_tools` is called when the build needs them, which is at its very end.
    """
    # The state is checked before taking the lock too, since a shared image folder may be read-only.
    if catalog.state(recipe) == "built" and not force:
        return False
    home = catalog.folder / recipe.name
    home.mkdir(parents=True, exist_ok=True)
    with suppress(PermissionError):
        home.chmod(home.stat().st_mode | 0o055)  # Override the umask, since another user's daemon may share the images.
    with open(catalog.lock_file(recipe), "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say("waiting for another build of this image")
            fcntl.flock(lock, fcntl.LOCK_EX)
        if catalog.state(recipe) == "built" and not force:
            return False
        scratch = home / ".building"
        shutil.rmtree(scratch, ignore_errors=True)
        check_can_build([recipe], catalog.folder)
        (scratch / "image").mkdir(parents=True)
        try:
            _Build(recipe, mirrors, scratch, say).run()
            if recipe.name != TOOLS:
                wait_for_tools()
                tools = catalog.require(tools_recipe())
                (scratch / "image/tools").symlink_to(f"../../{TOOLS}/{tools.build}")
            name = f"{recipe.digest}-{secrets.token_hex(3)}"
            (scratch / "image").rename(home / name)
            (scratch / "current").symlink_to(name)
            (scratch / "current").replace(home / "current")
            sync(home)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    return True


@dataclass
class _Build:
    """One build of a recipe. It works in `scratch`, and leaves the result in `scratch / "image"`."""

    recipe: Recipe
    mirrors: Mirrors
    scratch: Path
    say: Callable[[str], None]

    @property
    def extras(self) -> Path:
        """The folder of files that are copied over the Debian installation."""
        return self.scratch / "extras"

    @property
    def _is_tools(self) -> bool:
        return self.recipe.name == TOOLS

    def run(self) -> None:
        mmdebstrap = find_program("mmdebstrap")
        mke2fs = find_program("mke2fs")
        as_root = [] if os.geteuid() == 0 else [find_program("fakeroot")]
        (self.extras / "usr/local/bin").mkdir(parents=True)
        if self.recipe.conda.packages:
            self._stage_conda()
        for package in self.recipe.npm:
            self._stage_npm(package)
        self._bootstrap(mmdebstrap)
        self.say("writing the disk")
        if self._is_tools:
            script = _WRITE_TOOLS
            arguments = [DEFAULT_AGENT, AGENTS[DEFAULT_AGENT].command]
        else:
            script = _WRITE_DISK
            arguments = [DISK_SIZE]
        self._command("writing the disk", [*as_root, "sh", "-c", script, "sh", mke2fs, *arguments])
        with tarfile.open(self.scratch / "boot.tar") as boot:
            boot.extraction_filter = getattr(tarfile, "data_filter", None)
            boot.extractall(self.scratch / "image")
        for path in [self.scratch / "image", *(self.scratch / "image").rglob("*")]:
            path.chmod(0o755 if path.is_dir() else 0o444)
            sync(path)

    def _stage_conda(self) -> None:
        self.say(f"fetching {', '.join(self.recipe.conda.packages)} from conda-forge")
        target = self.extras / conda.PREFIX.relative_to("/")
        conda.install(self.recipe.conda.packages, self.mirrors.conda or "conda-forge", target, self.scratch / "cache")
        shutil.rmtree(target / "conda-meta")  # conda-meta would leak the mirror's URL and this host's paths.
        self._link(conda.PREFIX / "bin", self.recipe.conda.commands)

    def _stage_npm(self, package: Npm) -> None:
        self.say(f"fetching {package.package}@{package.version} from npm")
        home = Path("opt") / package.package.rpartition("/")[2]
        # The image's own npm does the fetching, so that the host needs none.
        npm.unpack(package, self.extras / conda.PREFIX.relative_to("/") / "bin", self.scratch, self.extras / home)
        self._link("/" / home, package.commands)

    def _link(self, folder: Path, commands: tuple[str, ...]) -> None:
        """Puts the commands on the image's PATH. `folder` is where they are in the image."""
        for command in commands:
            (self.extras / "usr/local/bin" / Path(command).name).symlink_to(folder / command)

    def _bootstrap(self, mmdebstrap: str) -> None:
        """Installs Debian, copies the extras over it, runs the recipe's steps, and leaves the result in tar files."""
        pack = ["tar", "-cf", "extras.tar", "--owner=0", "--group=0", "--mode=go=rX", "-C", "extras", "."]
        self._command("packing", pack)
        for folder in (self.extras, self.scratch / "cache"):
            shutil.rmtree(folder, ignore_errors=True)
        self.say("fetching Debian's list of packages")
        in_chroot = 'chroot "$1" env -i PATH=/usr/local/bin:/usr/sbin:/usr/bin HOME=/root sh -ec '
        hooks = [
            "tar-in extras.tar /",
            *(in_chroot + shlex.quote(step) for step in self.recipe.run),
            _FETCH_BOOT_PACKAGES,
            'rm "$1/etc/dpkg/dpkg.cfg.d/99mmdebstrap"',
            in_chroot + shlex.quote(FINISH_SCRIPT.read_text()),
            "tar-out /tmp/boot boot.tar",
            'rm -r "$1/tmp/boot"',
        ]
        if self._is_tools:
            hooks += [in_chroot + shlex.quote(TOOLS_SCRIPT.read_text()), "tar-out /tmp/tools tools.tar"]
        mode = "root" if os.geteuid() == 0 else "unshare"
        argv = [
            mmdebstrap,
            "--variant=apt",
            "--architectures=amd64",
            f"--mode={mode}",
            f"--keyring={KEYRING}",
            f"--aptopt={apt.options()}",
            # The finished disk is synced as a whole, so dpkg need not sync each file. A hook removes this setting.
            "--dpkgopt=force-unsafe-io",
            f"--include={','.join(self.recipe.packages)}",
            *(f"--customize-hook={hook}" for hook in hooks),
            self.recipe.suite,
            os.devnull if self._is_tools else "root.tar",
            *apt.sources(self.recipe.suite, self.mirrors.debian),
        ]
        self._command("installing Debian", argv, {"TMPDIR": str(unpacking_folder())})

    def _command(self, doing: str, argv: list[str], env: dict[str, str] | None = None) -> str:
        """Runs one step, passing on mmdebstrap's progress, and returns its output."""
        stderr_lines = []
        with open(self.scratch / "output", "w+", errors="replace") as output:
            with subprocess.Popen(
                argv,
                cwd=self.scratch,
                env=os.environ | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.PIPE,
                text=True,
                errors="replace",
                umask=0o022,
            ) as process:
                for line in process.stderr or ():
                    stderr_lines.append(line)
                    if line.startswith(("I: downloading", "I: installing", "I: creating")):
                        self.say(line[3:].strip(". \n"))
            output.seek(0)
            if process.returncode == 0:
                return output.read()
        raise HopdError(
            f"the image {self.recipe.name} failed while {doing}",
            "mend what the lines below name and build again; existing images are untouched",
            detail="".join(stderr_lines[-20:]).rstrip(),
        )
