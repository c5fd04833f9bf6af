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
    """Turns each image into a link to it, and puts the host after each link that has words of its own.

    Two kinds of link are reduced to their words: one inside another, and one with no address, which would lead to the
    dashboard.
    """
    tamed: list[Token] = []
    address = ""  # The address of the outermost link that is open.
    depth = 0
    for token in tokens:
        if token.type == "image":
            words = _words(token.content or "image")
            if depth:
                tamed.append(words)
            else:
                link = Token("link_open", "a", 1, attrs={"href": token.attrs["src"]})
                tamed += _tame([link, words, Token("link_close", "a", -1)])
        elif token.type == "link_open":
            depth += 1
            if depth == 1:
                address = str(token.attrs["href"])
                if address:
                    token.attrs = {"href": address, "target": "_blank", "rel": "noopener noreferrer"}
                    tamed.append(token)
        elif token.type == "link_close":
            depth -= 1
            if depth == 0 and address:
                host = _host(address)
                _, _, after_scheme = tamed[-1].content.partition("://")
                shows_its_host = token.info == "auto" and after_scheme.startswith(host)
                tamed.append(token)
                if not shows_its_host:
                    tamed.append(_words(f" ({host})"))
        else:
            tamed.append(token)
    return tamed


def _tame_all(state: StateCore) -> None:
    for token in state.tokens:
        token.attrs.pop("style", None)  # This is a table's alignment, which the page's policy would refuse.
        if token.children:
            token.children = _tame(token.children)


_PARSER = _Parser("gfm-like", {"html": False, "breaks": True, "maxNesting": 10})
if _PARSER.linkify:
    _PARSER.linkify.set({"fuzzy_link": False, "fuzzy_email": False})  # Otherwise setup.py would be a link.
_PARSER.core.ruler.push("tame", _tame_all)


@lru_cache(maxsize=512)
def to_html(reply: str) -> Markup:
    # Escaping comes last too, since an entity such as &#x202e; spells a control character.
    return Markup(text.block(_PARSER.render(text.block(reply))))
