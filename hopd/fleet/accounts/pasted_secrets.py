"""Turns what was pasted for a secret into its value, and says what looks like a mistake."""

import re

from box_guest.protocol.text import decode
from hopd.api.account import MAX_SECRET
from hopd.core.errors import UsageError
from hopd.egress.dialects import AGENT_CREDENTIALS, DIALECTS, WITHHELD

_ASSIGNMENT = re.compile(
    r"""
    \s* (?: export\s+ | set\s+ | \$env: )?
    (?P<name> [A-Za-z_]\w* ) \s* = \s*
    (?P<quote> ["'] )?
    (?P<value> (?(quote) (?: (?!(?P=quote)) . )+ | \S+? ) )  # Only a quoted value may hold spaces.
    (?(quote) (?P=quote) )
    ;? \s*
    """,
    re.ASCII | re.VERBOSE,
)
"""Matches NAME=VALUE as it is written for a Unix shell, cmd or PowerShell.

`shlex` is not used, because a secret must be kept byte for byte. It would drop the backslashes and inner quotes of a
value, fail on a lone apostrophe, and not read PowerShell's `$env:NAME = "VALUE"` as an assignment.
"""
_HEADER = re.compile(r"\s*(?:(?:authorization|x-api-key)\s*:\s*)?(?:bearer\s+)?", re.IGNORECASE)
"""Matches what comes before the token in an HTTP header."""
_AGENT_CREDENTIAL_NAME = re.compile(r"(ANTHROPIC|CLAUDE|OPENAI|CODEX)\w*_(KEY|TOKEN)", re.IGNORECASE)
_NAME_BY_PREFIX = {
    b"sk-ant-oat": "CLAUDE_CODE_OAUTH_TOKEN",
    b"sk-ant-api": "ANTHROPIC_API_KEY",
    b"sk-proj-": "OPENAI_API_KEY",
}


def clean_value(name: str, value: bytes) -> bytes:
    """Returns the value to store for what was pasted.

    An agent's credential loses all that is not the token. Any other secret loses only an assignment to its own name,
    or else one trailing newline.
    """
    if len(value) > MAX_SECRET + 2 or len(_without_newline(value)) > MAX_SECRET:
        raise UsageError("the secret is over 64 KiB", "copy large files into the box instead")
    value = _token(name, decode(value)) if name in AGENT_CREDENTIALS else _plain_value(name, value)
    if not value:
        raise UsageError(
            "the secret is empty", f'give it on stdin: printf %s "$VALUE" | ssh cli@HOST secret set {name}'
        )
    if b"\0" in value:
        raise UsageError("an environment variable cannot hold a NUL byte", "store the secret as base64")
    return value


def _plain_value(name: str, pasted: bytes) -> bytes:
    assignment = _ASSIGNMENT.fullmatch(decode(pasted))
    if assignment and assignment["name"] == name:
        return assignment["value"].encode()
    return _without_newline(pasted)


def _token(name: str, text: str) -> bytes:
    """Returns the token in a pasted text, without any header's name, assignment or white space."""
    text = _HEADER.sub("", text, count=1)
    text = re.sub(r"\A(export|set)\s", "", text)
    # A token has no spaces, so any that it arrives with came from the pasting.
    token = "".join(text.split())
    assignment = _ASSIGNMENT.fullmatch(token)
    # A token that ends in base64's padding matches too, with a value that is only "=".
    if assignment and assignment["value"].strip("="):
        if assignment["name"] != name:
            raise UsageError(f"that sets another variable than {name}", "copy just the token, from after the =")
        token = assignment["value"]
    is_printable_ascii = token.isascii() and token.isprintable()
    has_shell_syntax = '"' in token or "'" in token or token.startswith(("$", f"{name}="))
    if not is_printable_ascii or has_shell_syntax:
        raise UsageError(f"that does not look like a value for {name}", "copy just the token, without quotes")
    return token.encode()


def _without_newline(value: bytes) -> bytes:
    return value[:-2] if value.endswith(b"\r\n") else value.removesuffix(b"\n")


def warnings_for(name: str, value: bytes, *, in_box: bool) -> list[str]:
    """Returns a warning for each way in which the secret looks like a mistake."""
    if name in AGENT_CREDENTIALS:
        for prefix, likely_name in _NAME_BY_PREFIX.items():
            if value.startswith(prefix) and likely_name != name:
                return [f"that looks like a value for {likely_name}, and the API would reject it as {name}"]
        return []
    warnings = []
    prefixes = tuple(dialect.credential_start.encode() for dialect in DIALECTS)
    looks_like_a_credential = _AGENT_CREDENTIAL_NAME.fullmatch(name) or value.startswith(prefixes)
    payers = f"{', '.join(AGENT_CREDENTIALS[:-1])} and {AGENT_CREDENTIALS[-1]}"
    if in_box and looks_like_a_credential:
        warnings.append(f"the real value of {name} enters your boxes, and pays for no run; only {payers} do")
    elif name in WITHHELD and not in_box:
        warnings.append(f"{name} pays for no run, as only {payers} do; --host gives it to one host's requests")
    if value.lower().startswith(b"bearer "):
        warnings.append(
            "the value starts with Bearer, which is stored with it; set it again if you meant just the token"
        )
    return warnings


def clean_key(pasted: bytes) -> str:
    """Returns a model server's key, without the header, assignment or quotes that it was copied with."""
    key = _HEADER.sub("", decode(pasted), count=1).strip()
    assignment = _ASSIGNMENT.fullmatch(key)
    if assignment and assignment["value"].strip("="):
        return assignment["value"]
    return key[1:-1] if re.fullmatch("\".+\"|'.+'", key) else key
