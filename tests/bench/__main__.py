import io
import os
import sys
from contextlib import redirect_stdout

import hopd.host  # noqa: F401  It quiets asyncssh's warnings.
from tests.bench import delegating, scale, sdk, ssh, starting
from tests.bench.figures import report
from tests.support.daemon import daemon_at_work
from tests.support.model_api import ModelApi

PARTS = {"ssh": ssh, "sdk": sdk, "starting": starting, "scale": scale, "delegating": delegating}

if not set(sys.argv[1:]) <= set(PARTS):
    sys.exit(f"usage: make bench ARGS='PART…', where the parts are {', '.join(PARTS)}")
for name in sys.argv[1:] or PARTS:
    part = PARTS[name]
    print(f"measuring {name}…", file=sys.stderr)
    with redirect_stdout(io.StringIO()), ModelApi() as api:
        with daemon_at_work(api.url, "--driver", part.DRIVER, *part.FLAGS) as daemon:
            person = daemon.start().person("alice")
            isolation = next(it["isolation"] for it in person.json("drivers") if it["state"] == "ready")
            figures = list(part.measure(daemon, person))
    print(f"\n{part.DRIVER} driver ({isolation}), {os.cpu_count()} cores\n{report(figures)}", flush=True)
