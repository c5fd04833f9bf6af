"""The wheel, away from the checkout, and as an ordinary user when the tests run as root."""

import os
import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest

from tests.support.daemon import IMAGE_DIR, run
from tests.support.model_api import bash, say

CHECKOUT = Path(__file__).parents[2]
NOBODY = 65534


@pytest.fixture
def installed():
    """A command that runs the wheel's hopd, which can import the dependencies but not the checkout."""
    with tempfile.TemporaryDirectory(prefix="hopd-wheel-") as name:
        folder = Path(name)
        folder.chmod(0o755)
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, CHECKOUT).ok()
        (wheel,) = folder.glob("*.whl")
        run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", folder / "lib", wheel).ok()
        # -S keeps the editable install's .pth file from being read.
        path = f"PYTHONPATH={folder / 'lib'}:{sysconfig.get_path('purelib')}"
        yield ("env", path, sys.executable, "-BS", "-m", "hopd")


def as_nobody(command, home):
    """Root's folders, where Python and the images may be, are opened to that user for this command alone."""
    needed = [Path(sys.base_prefix), Path(sys.prefix), IMAGE_DIR]
    closed = sorted({above for path in needed for above in path.parents if not above.stat().st_mode & 0o001})
    script = "set -e\n"
    for number, path in enumerate(needed):
        script += f"mkdir -p '{home}/.kept/{number}'; mount --bind '{path}' '{home}/.kept/{number}'\n"
    script += "".join(f"[ ! -d '{path}' ] || mount -t tmpfs -o mode=755 tmpfs '{path}'\n" for path in closed)
    for number, path in enumerate(needed):
        script += f"mkdir -p '{path}'; mount --move '{home}/.kept/{number}' '{path}'\n"
    script += f'exec setpriv --reuid={NOBODY} --regid={NOBODY} --clear-groups "$@"'
    shutil.chown(home, NOBODY, NOBODY)
    return ("unshare", "--mount", "sh", "-c", script, "sh", *command)


def test_the_wheel_runs_the_main_job_without_root(installed, own_daemon, api):
    daemon = own_daemon()
    daemon.command = as_nobody(installed, daemon.folder) if os.geteuid() == 0 else installed
    daemon.start("quickstart")
    person = daemon.stranger("operator")
    shutil.copy(daemon.folder / ".ssh/id_ed25519", person.key)
    Path(f"{person.key}.pub").unlink()

    assert f"-p {daemon.port} cli@localhost secret set CLAUDE_CODE_OAUTH_TOKEN" in daemon.log
    assert person.json("whoami")["admin"] is True
    person.set_secret("CLAUDE_CODE_OAUTH_TOKEN", "sk-ant-oat01-made-up")
    script = api.script(bash("echo made > file"), say("finished"))
    assert "finished\n✓ done" in person.ssh("fixer:claude-code", "box-guest agent", script).ok()
    assert person.ssh("fixer", "cat file").ok() == "made\n"
    person.ssh("fixer", "mkdir /wrk/shut; head -c 2M /dev/urandom > /wrk/shut/hidden; chmod 0 /wrk/shut").ok()
    assert person.json("whoami")["use"]["wrk"] > 2 << 20
    daemon.hopd("backup", daemon.folder / "backup.tar").ok()
    assert "shut/hidden" in run("tar", "-tf", daemon.folder / "backup.tar").ok()
    daemon.hopd("restore", daemon.folder / "backup.tar", "--state-dir", daemon.folder / "copy").refused(4, "--key")
    assert not (daemon.folder / "copy/restoring").exists()
    assert Path(f"/proc/{daemon.process.pid}").stat().st_uid != 0
