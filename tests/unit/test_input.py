"""What people type and save: logins, durations, keys, secrets, answers and settings."""

import asyncssh
import pytest
from hypothesis import given
from hypothesis import strategies as st

from box_guest.protocol.durations import format_duration, parse_duration
from hopd.core.errors import RefusedError, UsageError
from hopd.fleet.accounts.secret_service import clean_value
from hopd.fleet.accounts.ssh_keys import read_public_keys
from hopd.fleet.base.names import Login, parse_login
from hopd.fleet.inbox.answers import match_answer
from hopd.settings import load_settings
from hopd.store.records import Ask


@pytest.mark.parametrize(
    ("text", "login"),
    [
        ("Fixer", Login("fixer")),
        ("a.b:claude:large", Login("a", "b", "claude", "large")),
        ("a+base+SMALL", Login("a", None, "base", "small")),
        ("a::small", Login("a", None, None, "small")),
    ],
)
def test_logins(text, login):
    assert parse_login(text) == login


@given(st.text("aZ0_-.:+/ \n\u212a", max_size=12))
def test_a_login_is_refused_or_safe_as_a_path(text):
    try:
        login = parse_login(text)
    except UsageError:
        return
    assert set(login.name + (login.workspace or "")) <= set("az0_-") and login.name[0].isalnum()


def test_durations():
    assert [parse_duration(text) for text in ("90s", "10M", "1h30m", "2d", "0", "1.5")] == [
        90,
        600,
        5400,
        172800,
        0,
        1.5,
    ]
    assert [format_duration(seconds) for seconds in (0.2, 200, 3605, 100_000)] == ["0s", "3m20s", "1h", "1d3h"]


@pytest.mark.parametrize("text", ["", "-1", "1h30", "m", "5ms", "inf", "1e9", "9" * 400, "²"])
def test_what_is_no_duration(text):
    with pytest.raises(ValueError, match="not a duration"):
        parse_duration(text)


def test_keys_as_people_save_them():
    one, two = (asyncssh.generate_private_key("ssh-ed25519", comment="me at home") for _ in range(2))
    text = f"# mine\n\n {one.export_public_key().decode()}{two.export_public_key('rfc4716').decode()}".replace(
        "\n", "\r\n"
    )
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        found = {key.fingerprint for key in read_public_keys(text.encode(encoding))}
        assert found == {one.get_fingerprint(), two.get_fingerprint()}
    for data in (
        b"",
        b"ssh-ed25519 AAAA",
        b"\xff\0",
        b'command="x" ' + one.export_public_key(),
        one.export_private_key(),
    ):
        with pytest.raises(UsageError):
            read_public_keys(data)


@pytest.mark.parametrize(
    "pasted", [b"sk-ant-x\n", b"sk-ant-x\r\n", b" sk-\n  ant-x\n\n", "sk-ant-x\r\n".encode("utf-16")]
)
def test_a_pasted_token_is_mended(pasted):
    assert clean_value("CLAUDE_CODE_OAUTH_TOKEN", pasted) == b"sk-ant-x"


@pytest.mark.parametrize(("value", "stored"), [(b" a b ", b" a b "), (b"a\n\n", b"a\n"), (b"a\r\nb\r\n", b"a\r\nb")])
def test_other_secrets_lose_only_one_newline(value, stored):
    assert clean_value("OTHER", value) == stored


def test_a_choice_is_matched_by_text_before_number():
    ask = Ask(
        id="q", box_id="b", run_id=None, kind="choice", question="?", options=["3", "US", "us", "Größe"], created_at=0
    )
    assert [match_answer(ask, ask.options, text) for text in ("3", "2", "us", " GRÖSSE\n")] == [
        "3",
        "US",
        "us",
        "Größe",
    ]
    for text in ("Us", "0", "5", ""):
        with pytest.raises(RefusedError, match="1\\) 3, 2\\) US"):
            match_answer(ask, ask.options, text)


def test_a_flag_beats_a_variable_beats_the_file(tmp_path):
    file = tmp_path / "hopd.toml"
    file.write_bytes(
        '\ufeff accel = "kvm" \r\ndriver = "file"\r\nssh-listen = "[::1]:1"\r\nboot_timeout = 5\r\n'.encode()
    )
    settings = load_settings(
        {"accel": "auto"}, file, {"HOPD_ACCEL": "tcg", "HOPD_DRIVER": "variable", "HOPD_HOST": "x"}
    )
    assert (settings.accel, settings.driver, settings.ssh_listen, settings.boot_timeout) == (
        "auto",
        "variable",
        "[::1]:1",
        "5",
    )


@pytest.mark.parametrize(
    ("text", "environ", "phrase"),
    [
        ('stat_dir = "x"', {}, "did you mean state_dir?"),
        ("", {"HOPD_ACEL": "tcg"}, "did you mean HOPD_ACCEL?"),
        ("", {"HOPD_SSH_LISTEN": "localhost"}, "HOPD_SSH_LISTEN cannot be 'localhost'"),
        ('model_url = "example.org"', {}, "http://"),
        ("accel = tcg", {}, "not valid TOML"),
        ('egress = ""', {}, "egress in {} cannot be ''"),
        ('egress = "opne"', {}, "egress in {} cannot be 'opne' — there is no policy 'opne'; did you mean open?"),
        ('egress_allow_private = ["http://a"]', {}, "egress_allow_private in {} cannot be"),
        ('state_dir = ""', {}, "state_dir in {} cannot be ''"),
        ('image_dir = "~no-such-user/images"', {}, "image_dir in {} cannot be"),
        ('tls_key = "a\\u0000b"', {}, "tls_key in {} cannot be"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, text, environ, phrase):
    (tmp_path / "hopd.toml").write_text(text)
    with pytest.raises(UsageError) as refusal:
        load_settings({}, tmp_path / "hopd.toml", environ)
    assert phrase.format(tmp_path / "hopd.toml") in str(refusal.value)
