import base64
import json
from urllib.parse import quote

import pytest

from hopd.fleet.accounts.redaction import Redactor
from hopd.fleet.accounts.secret_forms import forms_to_hold_back

KEY = "-----BEGIN PRIVATE KEY-----\nMIIEvQIBADANBgkqhkiG9w0BAQEFAASC\n-----END PRIVATE KEY-----\n"
ACCOUNT = {"type": "service_account", "pin": "é4711", "private_key": KEY}
PASSWORD = "p@ss w/rd&1(x)"


def in_base64(value, text):
    printed = base64.encodebytes(text.encode()).decode()
    return value, printed, printed[len(printed) // 2 :][:8]


@pytest.mark.parametrize(
    ("value", "printed", "telling"),
    [
        (json.dumps(ACCOUNT, indent=2), json.dumps(ACCOUNT, separators=(",", ":"), ensure_ascii=False), "4711"),
        (json.dumps(ACCOUNT), json.dumps(ACCOUNT, indent=4), "MIIEvQ"),
        (json.dumps(ACCOUNT), KEY, "MIIEvQ"),
        (PASSWORD, f"postgres://app:{quote(PASSWORD, safe='')}@db", "40ss"),
        in_base64(PASSWORD, PASSWORD),
        in_base64(PASSWORD, f"a:{PASSWORD}"),
        in_base64(PASSWORD, f"abc:{PASSWORD}\n"),
        in_base64(KEY, KEY),
        (PASSWORD, "password=p%40ss+w%2Frd%261%28x%29", "40ss"),
        (PASSWORD, "p%40ss%20w%2Frd%261(x)", "40ss"),
        (f"postgres://app:{quote(PASSWORD, safe='')}@db/app", f"bad password {PASSWORD}", "p@ss"),
    ],
)
def test_a_secret_is_found_as_programs_print_it(value, printed, telling):
    assert telling in printed and telling not in Redactor([("NAME", value.encode())]).text(printed)
    assert any(form in printed for form in forms_to_hold_back(value.encode()))


@pytest.mark.parametrize(
    ("value", "honest"),
    [
        ("postgres", "import postgres"),
        ("Production", "Production"),
        ("8080", "port = 8080"),
        (KEY, 'if line == "-----BEGIN PRIVATE KEY-----":'),
        (json.dumps(ACCOUNT, indent=2), '  "type": "service_account",'),
        ("postgres://postgres:postgres@db/app", "image: postgres"),
    ],
)
def test_honest_work_is_not_held_back(value, honest):
    assert not any(form in honest for form in forms_to_hold_back(value.encode()))
