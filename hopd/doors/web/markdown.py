"""An agent's reply as HTML. It gets no markup of its own, loads nothing, and cannot hide where a link leads."""

from functools import lru_cache
from urllib.parse import urlsplit

from markdown_it import MarkdownIt
from markdown_it.rules_core import StateCore
from markdown_it.token import Token
from markupsafe import Markup

from box_guest.protocol import text

_SCHEMES = ("http://", "https://", "mailto:")


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return url.lower().startswith(_SCHEMES)


def _words(content: str) -> Token:
    return Token("text", "", 0, content=content)


def _host(address: str) -> str:
    try:
        return urlsplit(address).hostname or address
    except ValueError:
        return address


def _tame(tokens: list[Token]) -> list[Token]:
    """An image becomes a link to it, and a link with words of its own is followed by its host.

    Only its words are kept of a link inside another, and of one with no address, which would lead to the dashboard.
    """
    tamed, address, depth = list[Token](), "", 0
    for token in tokens:
        if token.type == "image":
            link = Token("link_open", "a", 1, attrs={"href": token.attrs["src"]})
            words = _words(token.content or "image")
            tamed += [words] if depth else _tame([link, words, Token("link_close", "a", -1)])
        elif token.type == "link_open":
            if (depth := depth + 1) == 1 and (address := str(token.attrs["href"])):
                token.attrs = {"href": address, "target": "_blank", "rel": "noopener noreferrer"}
                tamed.append(token)
        elif token.type != "link_close":
            tamed.append(token)
        elif (depth := depth - 1) == 0 and address:
            tamed.append(token)
            if not tamed[-2].content.partition("://")[2].startswith(_host(address)) or token.info != "auto":
                tamed.append(_words(f" ({_host(address)})"))
    return tamed


def _tame_all(state: StateCore) -> None:
    for token in state.tokens:
        token.attrs.pop("style", None)  # A table's alignment, which the page's policy would refuse.
        token.children = token.children and _tame(token.children)


_PARSER = _Parser("gfm-like", {"html": False, "breaks": True, "maxNesting": 10})
if _PARSER.linkify:
    _PARSER.linkify.set({"fuzzy_link": False, "fuzzy_email": False})  # Or setup.py would be a link.
_PARSER.core.ruler.push("tame", _tame_all)


@lru_cache(maxsize=512)
def to_html(reply: str) -> Markup:
    # Escaping comes last too, since an entity such as &#x202e; spells a control character.
    return Markup(text.block(_PARSER.render(text.block(reply))))
