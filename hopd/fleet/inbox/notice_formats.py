"""A notice as each kind of webhook takes it. Its text may be a box's own words, so it is never markup or a mention."""

import json
import re
from collections.abc import Callable

from hopd.fleet.base.clock import iso_time
from hopd.store.records import Notice, NoticeFormat

Post = tuple[dict[str, str], bytes]
"""Headers and a body."""
_BY_HOST: dict[str, NoticeFormat] = {
    "hooks.slack.com": "slack",
    **dict.fromkeys(("discord.com", "discordapp.com", "ptb.discord.com", "canary.discord.com"), "discord"),
}
_DISCORD_LIMIT = 2000


def suggested_format(host: str) -> NoticeFormat:
    return _BY_HOST.get(host, "ntfy")


def _as_json(value: object) -> Post:
    return {"Content-Type": "application/json"}, json.dumps(value).encode()


def _ntfy(it: Notice, link: str) -> Post:
    headers = {"Content-Type": "text/plain; charset=utf-8", "Title": it.title, "Click": link}
    body = "\n".join(filter(None, (it.title, it.text, link))).encode()
    return headers | {"Priority": "high" if it.urgent else "default"}, body


def _slack(it: Notice, link: str) -> Post:
    """Slack reads no markup or mention in plain_text. `text` is what a phone's notification shows."""

    def plain(kind: str, text: str) -> dict[str, object]:
        return {"type": kind, "text": {"type": "plain_text", "text": text, "emoji": False}}

    opening = {"type": "section", "text": {"type": "mrkdwn", "text": f"<{link}|Open in hopd>"}}
    blocks = [plain("header", it.title), *[plain("section", it.text)] * bool(it.text.strip()), opening]
    return _as_json({"text": it.title, "mrkdwn": False, "blocks": blocks, "unfurl_links": False, "unfurl_media": False})


def _discord(it: Notice, link: str) -> Post:
    """Discord's only plain text is a code block. A zero-width space after each backtick keeps that from ending."""
    start, end = "**" + re.sub(r"([^\w :]|_)", r"\\\1", it.title) + "**\n", f"<{link}>"
    room = _DISCORD_LIMIT - len(start) - len(end) - 10
    # Its limit may be counted in UTF-16.
    text = it.text.replace("`", "`\u200b").encode("utf-16-le")[: 2 * room].decode("utf-16-le", errors="ignore")
    return _as_json(
        {"content": start + f"```\n{text}\n```\n" * bool(text.strip()) + end, "allowed_mentions": {"parse": []}}
    )


def _json(it: Notice, link: str) -> Post:
    about = {"url": link, "box_id": it.box_id or None, "ask_id": it.ask_id, "created_at": iso_time(it.created_at)}
    return _as_json(it.model_dump(include={"title", "text", "urgent"}) | about)


FORMATS: dict[NoticeFormat, Callable[[Notice, str], Post]] = {
    "ntfy": _ntfy,
    "slack": _slack,
    "discord": _discord,
    "json": _json,
}
