"""Searches the files that a set-up has written for its owner's secrets, before other tasks get a copy of them."""

import os
import subprocess
import tempfile

from box_guest.programs import as_root, program_path
from box_guest.protocol.failure import CommandError

_IN_MEMORY = "/dev/shm"
_GREP_FOUND_NOTHING = 123
"""The status of xargs if some run of grep exits 1, or 2 for a file that has gone meanwhile."""


def find_stored_secret(forms: dict[str, str], since: float) -> dict[str, str] | None:
    """Returns a secret's name and one file that holds it. `forms` has each text to look for, with its secret's name."""
    # grep takes each line for a pattern, so a value of several lines is looked for by its longest.
    names = {max(form.splitlines(), key=len): name for form, name in forms.items()}
    find = [
        program_path("find"),
        "/",
        "-xdev",
        "-ignore_readdir_race",
        "-type",
        "f",
        "-newerct",
        f"@{since:f}",
        "-print0",
    ]
    listing = subprocess.run(as_root(*find), capture_output=True)
    if not listing.stdout:  # The set-up's own note is always among the new files.
        raise CommandError(listing.stderr.decode(errors="replace").partition("\n")[0], "", 1)
    with tempfile.NamedTemporaryFile(dir=_IN_MEMORY) as patterns:
        patterns.write(os.fsencode("\n".join(names)))
        patterns.flush()
        grep = [
            program_path("grep"),
            "--fixed-strings",
            "--text",
            "--only-matching",
            "--max-count=1",
            "--with-filename",
        ]
        search = [program_path("xargs"), "--null", *grep, "--null", f"--file={patterns.name}", "--"]
        found = subprocess.run(as_root(*search), input=listing.stdout, capture_output=True, env={"LC_ALL": "C"})
    if found.returncode not in (0, _GREP_FOUND_NOTHING):
        raise CommandError(found.stderr.decode(errors="replace").partition("\n")[0], "", 1)
    if not found.stdout:
        return None
    path, _, rest = found.stdout.partition(b"\0")
    return {"secret": names[os.fsdecode(rest.partition(b"\n")[0])], "place": path.decode(errors="replace")}
