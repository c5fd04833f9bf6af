import io
import os
import sys
from contextlib import nullcontext, redirect_stdout
from importlib import import_module

import hopd.host  # noqa: F401  It quiets asyncssh's warnings.
from tests.bench.figures import report
from tests.support.daemon import daemon_at_work
from tests.support.internet import own_network
from tests.support.model_api import ModelApi

PARTS = (
    "ssh",
    "vm",
    "agents",
    "tracing",
    "gateway",
    "sdk",
    "e2b",
    "starting",
    "forking",
    "overhead",
    "wrk",
    "wrk_in_containers",
    "workload",
    "workload_in_containers",
    "images",
    "wear",
    "scale",
    "delegating",
    "turns",
    "checking",
    "projects",
    "saving",
    "steps",
    "records",
    "interfaces",
    "ledger",
    "links",
    "forges",
)
if not set(sys.argv[1:]) <= set(PARTS):
    sys.exit(f"usage: make bench ARGS='PART…', where the parts are {', '.join(PARTS)}")
figures = []
try:
    for name in sys.argv[1:] or PARTS:
        part = import_module(f"tests.bench.{name}")
        print(f"measuring {name}…", file=sys.stderr)
        with redirect_stdout(io.StringIO()), own_network(), ModelApi() as api:
            with (
                daemon_at_work(api.url, "--driver", part.DRIVER, *part.FLAGS) as daemon,
                getattr(part, "setting", nullcontext)(daemon),
            ):
                daemon.api, person = api, daemon.start().person("alice")
                isolation = next(it["isolation"] for it in person.json("drivers") if it["state"] == "ready")
                driver = {"vm": "vm, emulated" if "emulated" in isolation else "vm, KVM"}.get(part.DRIVER, part.DRIVER)
                figures += [(driver, figure) for figure in part.measure(daemon, person)]
finally:
    print(f"\nOn {os.cpu_count()} cores:\n{report(figures)}", flush=True)
