"""A repository in /wrk, and a model's part in fixing it and then taking a review."""

from tests.support.model_api import bash, say

ORIGIN = "/wrk/shop.git"
MODULE = "services/checkout/src/payments/providers/stripe/webhook_retry_policy.py"
REPLY = """## Done

I raised **the limit** in `setup.py`; see [the docs](http://docs.test/retries).

| Case | Result |
|---|--:|
| flaky | fixed |

<script>alert(1)</script> ![chart](http://docs.test/chart.png)"""


def make_origin(person):
    person.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
    person.ssh(
        "keeper",
        f"""set -e; git init -q -b main shop; cd shop; mkdir -p $(dirname {MODULE})
        printf 'import time\\nRETRIES = 1\\nPAUSE = 2\\n' > {MODULE}; git add .
        git -c user.name=Ada -c user.email=ada@example.org commit -qm Start; git clone -q --bare . {ORIGIN}""",
    ).ok()


def fix_and_take_review(api):
    return api.script(
        bash(f"sed -i 's/= 1/= 9/' {MODULE}; echo note > Müller.txt; git add .; git commit -qm 'Retry more often'"),
        say(REPLY),
        bash(f"sed -i 's/= 9/= 3/' {MODULE}; git commit -qam 'Three is enough'"),
        say("Changed it to three"),
    )


def pushed_module(person, box):
    return person.ssh("keeper", f"git -C {ORIGIN} show hopd/{box}:{MODULE}").ok()
