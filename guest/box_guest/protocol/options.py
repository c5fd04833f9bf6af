"""Parses options around free text. ssh drops quotes, so the text is whatever words lie between the options."""

from box_guest.protocol.failure import CommandError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    Reader = Callable[[list[str]], tuple[str, int]]
    """A function that takes the words after an option, and returns the option's value and the number of words used."""

_MAX_TRAILING_WORDS = 64


def switch(_: list[str]) -> tuple[str, int]:
    """Reads an option that takes no value."""
    return "", 0


def value(words: list[str]) -> tuple[str, int]:
    """Reads an option whose value is one word."""
    return words[0], 1


class Parsed:
    """The options of a command line, and the place of its text."""

    def __init__(self) -> None:
        self.options: dict[str, str] = {}
        self.start = 0
        self.end = 0
        """The text is words[start:end]."""
        self.literal = False
        """Whether the text came after `--`."""
        self.notice = ""
        """A remark for the user, if the text starts with a word that looks like an option."""


def parse(words: list[str], readers: "Mapping[str, Reader]") -> Parsed:
    """Separates the options from the text. `readers` maps each option's name to the function that reads its value.

    Options may come before the text or at its very end. If the text starts with `--`, everything after that is text.
    """
    parsed = Parsed()
    parsed.start = _read_options(words, 0, readers, parsed.options)
    parsed.end = len(words)
    if words[parsed.start : parsed.start + 1] == ["--"]:
        parsed.start += 1
        parsed.literal = True
        return parsed
    # The text ends at the first place from which all the remaining words can be read as options.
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
    """Returns the index of the text's first word, which follows the leading options and any `--`."""
    index = _read_options(words, 0, readers, {})
    if words[index : index + 1] == ["--"]:
        return index + 1
    return index


def _read_options(words: list[str], index: int, readers: "Mapping[str, Reader]", into: dict[str, str]) -> int:
    """Reads the options that start at `index` into `into`. Returns the index of the first word after them."""
    while index < len(words):
        name, equals, attached = words[index].partition("=")
        if name not in readers:
            break
        rest = [attached, *words[index + 1 :]] if equals else words[index + 1 :]
        if readers[name] is switch:
            if equals:
                raise CommandError(f"{name} takes no value", f"write {name} alone")
        elif not equals and (not rest or rest[0] == "--" or rest[0] in readers):
            raise CommandError(f"{name} needs a value", "give one, or put -- before text that only mentions it")
        into[name], used = readers[name](rest)
        # In `--name=value`, the name shares a word with the start of the value.
        index += used if equals else used + 1
    return index


def with_plain_dashes(word: str) -> str:
    """Replaces a leading typographic dash with `--`. Editors and phones turn an option's two hyphens into one dash."""
    rest = word.lstrip("-\u2010\u2011\u2012\u2013\u2014\u2015\u2212")
    dashes = word[: len(word) - len(rest)]
    return word if dashes.isascii() else f"--{rest}"


def _looks_like_an_option(word: str) -> bool:
    return word.startswith("-") and word.lstrip("-")[:1].isalpha() and " " not in word


def _check_for_typos(text: list[str], readers: "Mapping[str, Reader]", parsed: Parsed) -> None:
    """Refuses a mistyped option in the places where an option could stand: the text's first word and its last two."""
    if not text:
        return
    for index in {0, max(0, len(text) - 2), len(text) - 1}:
        name = with_plain_dashes(text[index]).partition("=")[0]
        if name in readers and not text[index].startswith(name):
            raise CommandError(f"{text[index]} starts with a typographic dash", f"write {name}")
        if name in readers or not _looks_like_an_option(name):
            continue
        from box_guest.protocol.text import nearest

        match = nearest(name.lstrip("-"), [option[2:] for option in readers], 0.75)
        if match or (len(text) == 1 and name.startswith("--")):
            guess = f"did you mean --{match}?" if match else f"the options are {', '.join(readers)}."
            raise CommandError(f"there is no option {name}", f"{guess} If it is text, put -- before the text")
        if index == 0 and name.startswith("--"):
            parsed.notice = f"{name} is not an option here, so it is read as text"
