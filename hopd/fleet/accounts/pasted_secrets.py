"""Turns what was pasted for a secret into its value, and says what looks like a mistake."""

import re

from box_guest.protocol.text import decode
from hopd.core.errors import UsageError
from hopd.egress.providers import AGENT_CREDENTIALS, PROVIDERS, WITHHELD

MAX_VALUE = 64 * 1024
_ASSIGNMENT = re.compile(
    r"""\s*(?:export\s+|set\s+|\$env:)?([A-Za-z_]\w*)\s*=\s*(["'])?((?(2)(?:(?!\2).)+|\S+?))(?(2)\2);?\s*""", re.ASCII
)
"""Its groups are the name, the quote if there is one, and the value. Only a quoted value may hold spaces."""
_HEADER = re.compile(r"\s*(?:(?:authorization|x-api-key)\s*:\s*)?(?:bearer\s+)?", re.IGNORECASE)
_LOOKS_LIKE_AN_AGENTS = re.compile(r"(ANTHROPIC|CLAUDE|OPENAI|CODEX)\w*_(KEY|TOKEN)", re.IGNORECASE)
_KINDS = {b"sk-ant-oat": "CLAUDE_CODE_OAUTH_TOKEN", b"sk-ant-api": "ANTHROPIC_API_KEY", b"sk-proj-": "OPENAI_API_KEY"}


def clean_value(name: str, value: bytes) -> bytes:
    if len(value) > MAX_VALUE + 2 or len(_without_newline(value)) > MAX_VALUE:
        raise UsageError("the secret is over 64 KiB", "copy large files into the box instead")
    if name in AGENT_CREDENTIALS:
        value = _token(name, decode(value))
    elif (assigned := _ASSIGNMENT.fullmatch(decode(value))) and assigned[1] == name:
        value = assigned[3].encode()
    else:
        value = _without_newline(value)
    if not value:
        raise UsageError(
            "the secret is empty", f'give it on stdin: printf %s "$VALUE" | ssh cli@HOST secret set {name}'
        )
    if b"\0" in value:
        raise UsageError("an environment variable cannot hold a NUL byte", "store the secret as base64")
    return value


def _token(name: str, text: str) -> bytes:
    text = text[found.end() :] if (found := _HEADER.match(text)) else text
    # A token has no spaces, so any that it arrives with came from the pasting.
    token = "".join(re.sub(r"\A(export|set)\s", "", text).split())
    if (assigned := _ASSIGNMENT.fullmatch(token)) and assigned[3].strip("="):
        if assigned[1] != name:
            raise UsageError(f"that sets another variable than {name}", "copy just the token, from after the =")
        token = assigned[3]
    if not (token.isascii() and token.isprintable()) or {'"', "'"} & set(token) or token.startswith(("$", f"{name}=")):
        raise UsageError(f"that does not look like a value for {name}", "copy just the token, without quotes")
    return token.encode()


def _without_newline(value: bytes) -> bytes:
    return value[:-2] if value.endswith(b"\r\n") else value.removesuffix(b"\n")


def warnings_for(name: str, value: bytes, *, in_box: bool) -> list[str]:
    if name in AGENT_CREDENTIALS:
        kind = next((kind for start, kind in _KINDS.items() if value.startswith(start)), name)
        return [f"that looks like a value for {kind}, and the API would reject it as {name}"] * (kind != name)
    warnings = []
    starts = tuple(provider.credential_start.encode() for provider in PROVIDERS)
    payers = f"{', '.join(AGENT_CREDENTIALS[:-1])} and {AGENT_CREDENTIALS[-1]}"
    if in_box and (_LOOKS_LIKE_AN_AGENTS.fullmatch(name) or value.startswith(starts)):
        warnings.append(f"the real value of {name} enters your boxes, and pays for no run; only {payers} do")
    elif name in WITHHELD and not in_box:
        warnings.append(f"{name} pays for no run, as only {payers} do; --host gives it to one host's requests")
    if value.lower().startswith(b"bearer "):
        warnings.append(
            "the value starts with Bearer, which is stored with it; set it again if you meant just the token"
        )
    return warnings
