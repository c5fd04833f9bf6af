"""Formats a notice for each kind of webhook.

A notice's text may be a box's own words, so it is never sent in a form that could be read as markup or as a mention.
"""

import json
import re
from collections.abc import Callable

from hopd.api.vocabulary import NoticeFormat, iso_time
from hopd.store.records import Notice

Post = tuple[dict[str, str], bytes]
"""The headers and the body of a request to a webhook."""
_BY_HOST: dict[str, NoticeFormat] = {
    "hooks.slack.com": "slack",
    "discord.com": "discord",
    "discordapp.com": "discord",
    "ptb.discord.com": "discord",
    "canary.discord.com": "discord",
}
_DISCORD_LIMIT = 2000


def suggested_format(host: str) -> NoticeFormat:
    return _BY_HOST.get(host, "ntfy")


def _as_json(value: object) -> Post:
    return {"Content-Type": "application/json"}, json.dumps(value).encode()


def _ntfy(notice: Notice, link: str) -> Post:
    headers = {
        "Content-Type": "text/plain; charset=utf-8",
        "Title": notice.title,
        "Click": link,
        "Priority": "high" if notice.urgent else "default",
    }
    body = "\n".join(part for part in (notice.title, notice.text, link) if part)
    return headers, body.encode()


def _slack(notice: Notice, link: str) -> Post:
    """Puts the notice in plain_text blocks, in which Slack reads no markup or mention."""

    def plain(kind: str, text: str) -> dict[str, object]:
        return {"type": kind, "text": {"type": "plain_text", "text": text, "emoji": False}}

    blocks = [plain("header", notice.title)]
    if notice.text.strip():
        blocks.append(plain("section", notice.text))
    blocks.append({"type": "section", "text": {"type": "mrkdwn", "text": f"<{link}|Open in hopd>"}})
    # The outer `text` is what a phone's notification shows.
    message = {"text": notice.title, "mrkdwn": False, "blocks": blocks, "unfurl_links": False, "unfurl_media": False}
    return _as_json(message)


def _discord(notice: Notice, link: str) -> Post:
    """Puts the notice's text in a code block, which is Discord's only form of plain text."""
    escaped_title = re.sub(r"([^\w :]|_)", r"\\\1", notice.title)
    heading = f"**{escaped_title}**\n"
    footer = f"<{link}>"
    room = _DISCORD_LIMIT - len(heading) - len(footer) - 10
    # A zero-width space after each backtick keeps the text from ending the code block.
    text = notice.text.replace("`", "`\u200b")
    # Discord may count its limit in UTF-16 code units, so the text is cut in those.
    text = text.encode("utf-16-le")[: 2 * room].decode("utf-16-le", errors="ignore")
    code_block = f"```\n{text}\n```\n" if text.strip() else ""
    return _as_json({"content": heading + code_block + footer, "allowed_mentions": {"parse": []}})


def _json(notice: Notice, link: str) -> Post:
    content = notice.model_dump(include={"title", "text", "urgent"})
    about = {
        "url": link,
        "box_id": notice.box_id or None,
        "ask_id": notice.ask_id,
        "created_at": iso_time(notice.created_at),
    }
    return _as_json(content | about)


FORMATS: dict[NoticeFormat, Callable[[Notice, str], Post]] = {
    "ntfy": _ntfy,
    "slack": _slack,
    "discord": _discord,
    "json": _json,
}
