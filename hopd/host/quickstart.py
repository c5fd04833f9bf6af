"""The `hopd quickstart` command."""

import fcntl
import getpass
import os
import pwd
import re
import shlex
import signal
import subprocess
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Annotated

import anyio
from cyclopts import Parameter

from hopd.catalog.recipes import PACKS, Recipe
from hopd.catalog.requirements import check_can_build
from hopd.core.errors import HopdError
from hopd.fleet.accounts.principal import OPERATOR
from hopd.fleet.base.names import DEFAULT_IMAGE
from hopd.host import catalog
from hopd.host.catalog import catalog_of
from hopd.host.demonstration import serving_the_demonstration
from hopd.host.listeners import check_addresses_are_free
from hopd.host.parameters import Configured
from hopd.host.preflight import check_can_serve, configured_driver
from hopd.host.serve import run_daemon
from hopd.host.users import open_users, read_key_file
from hopd.settings import Address, Settings
from hopd.system.programs import find_program

_DEFAULT_KEYS = ("id_ed25519", "id_ecdsa", "id_rsa", "id_ed25519_sk", "id_ecdsa_sk")
_WELCOME = """
hopd is ready. In another terminal, with a token from `claude setup-token`:

    printf %s "$TOKEN" | {control} secret set CLAUDE_CODE_OAUTH_TOKEN
    {box} box-guest agent "write fizzbuzz.py and run it"
    {control} ps
    {control} login    # a link to the dashboard

When ssh asks, the host key is {fingerprint}. Ctrl-C here stops the daemon.
"""
_WELCOME_TO_THE_DEMONSTRATION = """
hopd is ready, as a DEMONSTRATION: a script stands in for the model, and knows
only the task in docs/tutorial.md. Go on with that, in another terminal:

    {control} ps

When ssh asks, the host key is {fingerprint}. Ctrl-C here stops the daemon.
"""


async def quickstart(
    *,
    key: Annotated[Path | None, Parameter(help="Your public key. By default, the one in ~/.ssh.")] = None,
    demo: Annotated[bool, Parameter(help="Use the tutorial's script in place of a model.", show_default=False)] = False,
    settings: Configured,
) -> None:
    """Build the images, enrol your key, and serve. The key becomes an admin's."""
    key_file = key.expanduser() if key else _own_key()
    keys = read_key_file(str(key_file))
    check_can_serve(settings, configured_driver(settings))
    if unbuilt := _unbuilt(settings):
        check_addresses_are_free(settings)
        check_can_build(unbuilt, settings.image_dir)
    async with open_users(settings, "quickstart") as users:
        if await users.with_key(OPERATOR, keys[0].fingerprint) is None:
            name = _admin_name()
            await users.add(OPERATOR, name, keys, admin=True)
            print(f"enrolled {key_file} as the admin {name}", file=sys.stderr)

    await anyio.to_thread.run_sync(partial(catalog.build, DEFAULT_IMAGE, settings=settings))

    ssh = _ssh_command(key_file)

    @asynccontextmanager
    async def welcome(address: Address, fingerprint: str) -> AsyncIterator[None]:
        control = ssh + address.ssh("cli").removeprefix("ssh")
        box = ssh + address.ssh("fixer:claude-code").removeprefix("ssh")
        text = _WELCOME_TO_THE_DEMONSTRATION if demo else _WELCOME
        print(text.format(control=control, box=box, fingerprint=fingerprint), flush=True)
        names = [recipe.name for recipe in _unbuilt(settings)]
        if catalog_of(settings).agents_without_a_pack():
            names.append(PACKS)
        building = _building_the_rest(settings, names) if names else nullcontext()
        async with building:
            yield

    with serving_the_demonstration() if demo else nullcontext(settings.model_url) as model_url:
        await run_daemon(settings.model_copy(update={"model_url": model_url}), welcome)


def _admin_name() -> str:
    """Returns the name of the Unix account, made into a valid name for a hopd user."""
    name = re.sub("[^a-z0-9_-]", "-", getpass.getuser().lower())
    return name.lstrip("_-")[:40] or "admin"


def _ssh_command(key_file: Path) -> str:
    """Returns "ssh", followed by `-i` and the private key if ssh would not find that key by itself."""
    # ssh looks in the account's home, whatever $HOME says.
    home = pwd.getpwuid(os.getuid()).pw_dir
    if key_file in [Path(home, ".ssh", f"{name}.pub") for name in _DEFAULT_KEYS]:
        return "ssh"
    private_key = str(key_file.absolute()).removesuffix(".pub")
    return f"ssh -i {shlex.quote(private_key)}"


def _unbuilt(settings: Settings) -> list[Recipe]:
    images = catalog_of(settings)
    return [recipe for recipe in images.recipes.values() if images.state(recipe) != "built"]


@asynccontextmanager
async def _building_the_rest(settings: Settings, names: list[str]) -> AsyncIterator[None]:
    """Builds the remaining images while the block runs, and interrupts the build when the block ends.

    The build is a separate process of low priority, so that it gives way to boxes.
    """
    print(f"Meanwhile, the other images are being built: {', '.join(names)}.", file=sys.stderr, flush=True)
    build_settings = settings.model_dump(
        include={"image_dir", "recipes", "debian_mirror", "conda_mirror"}, exclude_none=True
    )
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in build_settings.items()]
    argv = [find_program("nice"), sys.executable, "-m", "hopd", "catalog", "build", *names, *flags]
    with ExitStack() as stack:
        locks = [stack.enter_context(_queued(settings, recipe)) for recipe in _unbuilt(settings)]
        building = await anyio.open_process(
            argv, stdin=subprocess.DEVNULL, stdout=1, stderr=2, start_new_session=True, pass_fds=locks
        )
    async with building:
        try:
            yield
        finally:
            if building.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(building.pid, signal.SIGINT)


@contextmanager
def _queued(settings: Settings, recipe: Recipe) -> Iterator[int]:
    """Yields a lock for the build's process to inherit. While that lives, a box of the image waits for it."""
    path = catalog_of(settings).queue_file(recipe)
    path.parent.mkdir(exist_ok=True)
    with open(path, "w") as lock:
        with suppress(BlockingIOError):  # The build of the daemon before a reload is still ending.
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield lock.fileno()


def _own_key() -> Path:
    """Returns the path of the user's public key in ~/.ssh. Makes a key pair if there is none."""
    folder = Path.home() / ".ssh"
    for name in _DEFAULT_KEYS:
        if (folder / f"{name}.pub").exists():
            return folder / f"{name}.pub"
    private = folder / _DEFAULT_KEYS[0]
    if private.exists():
        raise HopdError(f"{private} has no public half", f"make it: ssh-keygen -y -f {private} > {private}.pub")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    keygen = subprocess.run([find_program("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", private])
    if keygen.returncode != 0:
        raise HopdError("ssh-keygen could not make a key", "make one yourself, and name it with --key")
    print(f"made the key {private}", file=sys.stderr)
    return private.with_suffix(".pub")
