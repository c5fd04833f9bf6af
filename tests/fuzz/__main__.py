"""What it finds is left in tests/fuzz/found, where the unit tests replay it."""

import subprocess
import sys
import tempfile
from pathlib import Path

import atheris

import hopd.host  # noqa: F401  It quiets asyncssh's warnings.

FOUND = Path(__file__).parent / "found"
seconds, *name = sys.argv[1:] or ["30"]
with atheris.instrument_imports(include=["hopd", "box_guest"] if name else ["nothing"]):
    from tests.fuzz.targets import TARGETS

if not name:
    failed = [it.__name__ for it in TARGETS if subprocess.run([*sys.orig_argv[:3], seconds, it.__name__]).returncode]
    sys.exit(f"faults in: {', '.join(failed)}" if failed else 0)
(target,) = (it for it in TARGETS if [it.__name__] == name)
with tempfile.TemporaryDirectory() as corpus:
    for number, seed in enumerate(TARGETS[target]):
        Path(corpus, str(number)).write_bytes(seed)
    options = [f"-max_total_time={seconds}", "-timeout=10", "-verbosity=0", "-print_final_stats=1"]
    atheris.Setup(["fuzz", corpus, *options, f"-artifact_prefix={FOUND}/{target.__name__}-"], target)
    atheris.Fuzz()
