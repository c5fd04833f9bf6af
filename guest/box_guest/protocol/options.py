"""Options around free text. ssh drops quotes, so the text is whatever words lie between the options."""

from box_guest.protocol.failure import CommandError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    Reader = Callable[[list[str]], tuple[str, int]]
    """Takes the words after an option, and returns its value and how many of them that used."""

_MAX_TRAILING_WORDS = 64


def switch(_: list[str]) -> tuple[str, int]:
    return "", 0


def value(words: list[str]) -> tuple[str, int]:
    return words[0], 1


class Parsed:
    def __init__(self) -> None:
        self.options: dict[str, str] = {}
        self.start = 0
        self.end = 0
        """The text is words[start:end]."""
        self.literal = False
        """The text came after `--`."""
        self.notice = ""


def parse(words: list[str], readers: "Mapping[str, Reader]") -> Parsed:
    """Options may come before the text or at its very end. After `--` all is text."""
    parsed = Parsed()
    parsed.start, parsed.end = _read_options(words, 0, readers, parsed.options), len(words)
    if words[parsed.start : parsed.start + 1] == ["--"]:
        parsed.start, parsed.literal = parsed.start + 1, True
        return parsed
    for end in range(max(parsed.start + 1, len(words) - _MAX_TRAILING_WORDS), len(words)):
        trailing: dict[str, str] = {}
        try:
            if _read_options(words, end, readers, trailing) == len(words):
                parsed.options |= trailing
                parsed.end = end
                break
        except CommandError:
            # A malformed option far from the end is taken for prose that mentions an option.
            if len(words) - end <= 4:
                raise
    _check_for_typos(words[parsed.start : parsed.end], readers, parsed)
    return parsed


def text_start(words: list[str], readers: "Mapping[str, Reader]") -> int:
    at = _read_options(words, 0, readers, {})
    return at + (words[at : at + 1] == ["--"])


def _read_options(words: list[str], at: int, readers: "Mapping[str, Reader]", into: dict[str, str]) -> int:
    while at < len(words):
        name, equals, attached = words[at].partition("=")
        if name not in readers:
            break
        rest = [attached, *words[at + 1 :]] if equals else words[at + 1 :]
        if readers[name] is switch:
            if equals:
                raise CommandError(f"{name} takes no value", f"write {name} alone")
        elif not rest or (not equals and (rest[0] == "--" or rest[0] in readers)):
            raise CommandError(f"{name} needs a value", "give one, or put -- before text that only mentions it")
        into[name], used = readers[name](rest)
        at += used + (not equals)
    return at


def with_plain_dashes(word: str) -> str:
    """Editors and phones turn the two hyphens of an option into one long dash."""
    rest = word.lstrip("-\u2010\u2011\u2012\u2013\u2014\u2015\u2212")
    return word if word[: len(word) - len(rest)].isascii() else f"--{rest}"


def _check_for_typos(text: list[str], readers: "Mapping[str, Reader]", parsed: Parsed) -> None:
    """Looks where an option could stand: at the start of the text and at its end."""
    for at in {0, max(0, len(text) - 2), len(text) - 1} if text else ():
        name = with_plain_dashes(text[at]).partition("=")[0]
        if name in readers and not text[at].startswith(name):
            raise CommandError(f"{text[at]} starts with a typographic dash", f"write {name}")
        if not name.startswith("-") or not name.lstrip("-")[:1].isalpha() or " " in name or name in readers:
            continue
        from box_guest.protocol.text import nearest

        match = nearest(name.lstrip("-"), [option[2:] for option in readers], 0.75)
        if match or (len(text) == 1 and name.startswith("--")):
            guess = f"did you mean --{match}?" if match else f"the options are {', '.join(readers)}."
            raise CommandError(f"there is no option {name}", f"{guess} If it is text, put -- before the text")
        if at == 0 and name.startswith("--"):
            parsed.notice = f"{name} is not an option here, so it is read as text"
