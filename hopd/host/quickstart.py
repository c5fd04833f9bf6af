"""hopd quickstart"""

import getpass
import os
import pwd
import re
import shlex
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import anyio
from cyclopts import Parameter

from hopd.errors import HopdError
from hopd.host import catalog
from hopd.host.parameters import Configured
from hopd.host.serve import run_daemon
from hopd.host.users import open_users, read_key_file
from hopd.programs import find_program
from hopd.settings import Address

_DEFAULT_KEYS = ("id_ed25519", "id_ecdsa", "id_rsa", "id_ed25519_sk", "id_ecdsa_sk")
_WELCOME = """
hopd is ready. In another terminal, with a token from `claude setup-token`:

    printf %s "$TOKEN" | {control} secret set CLAUDE_CODE_OAUTH_TOKEN
    {box} box-guest agent "write fizzbuzz.py and run it"
    {control} ps
    {control} login    # a link to the dashboard

When ssh asks, the host key is {fingerprint}. Ctrl-C here stops the daemon.
"""


async def quickstart(
    *,
    key: Annotated[Path | None, Parameter(help="Your public key. By default, the one in ~/.ssh.")] = None,
    settings: Configured,
) -> None:
    """Build the images, enrol your key, and serve. The key becomes an admin's."""
    public = key.expanduser() if key else _own_key()
    keys = read_key_file(str(public))
    await anyio.to_thread.run_sync(partial(catalog.build, settings=settings))
    async with open_users(settings, "quickstart") as users:
        if await users.with_key(keys[0].fingerprint) is None:
            name = re.sub("[^a-z0-9_-]", "-", getpass.getuser().lower()).lstrip("_-")[:40] or "admin"
            await users.add(name, keys, admin=True)
            print(f"enrolled {public} as the admin {name}", file=sys.stderr)

    # ssh looks in the account's home, whatever $HOME says.
    usual = [Path(pwd.getpwuid(os.getuid()).pw_dir, ".ssh", f"{name}.pub") for name in _DEFAULT_KEYS]
    ssh = "ssh" if public in usual else f"ssh -i {shlex.quote(str(public.absolute()).removesuffix('.pub'))}"

    def welcome(address: Address, fingerprint: str) -> None:
        control, box = (ssh + address.ssh(login).removeprefix("ssh") for login in ("cli", "fixer:claude-code"))
        print(_WELCOME.format(control=control, box=box, fingerprint=fingerprint), flush=True)

    await run_daemon(settings, welcome)


def _own_key() -> Path:
    folder = Path.home() / ".ssh"
    for name in _DEFAULT_KEYS:
        if (folder / f"{name}.pub").exists():
            return folder / f"{name}.pub"
    private = folder / _DEFAULT_KEYS[0]
    if private.exists():
        raise HopdError(f"{private} has no public half", f"make it: ssh-keygen -y -f {private} > {private}.pub")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    made = subprocess.run([find_program("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", private])
    if made.returncode != 0:
        raise HopdError("ssh-keygen could not make a key", "make one yourself, and name it with --key")
    print(f"made the key {private}", file=sys.stderr)
    return private.with_suffix(".pub")
