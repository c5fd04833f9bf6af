"""Tells a command's options from the free text that ends it, such as a task. ssh has dropped the user's quotes.

What cannot be meant is refused. What has two meanings is read in the documented one, with a notice.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from box_guest.protocol.durations import SPELLINGS
from box_guest.protocol.failure import CommandError
from box_guest.protocol.options import with_plain_dashes
from box_guest.protocol.text import nearest
from box_guest.protocol.tools import read_tools
from hopd.core.errors import UsageError
from hopd.doors.words import Word, text_of

_DURATIONS = ("--timeout", "--answer-within", "--stall")
_AMOUNTS = ("--max-cost", "--batch-cost")
_COMMANDS = ("--setup", "--then")
_MOST_OPTIONS = 200
_MOST_TOOL_WORDS = 256
_HELP = ("--help", "-h")
_QUOTE_THE_CHECK = "quote the check twice, as in --check \"'make test'\""


def check_count_of_options(count: int) -> None:
    """Parsing takes a time that grows faster than the number of options, and it holds up the whole daemon."""
    if count > _MOST_OPTIONS:
        raise UsageError(f"a command may have {_MOST_OPTIONS} options", "give fewer")


@dataclass
class TextCommand:
    """One command's line, after the command's own name."""

    _line: str
    _words: list[Word]
    _takes_value: Mapping[str, bool]
    """For each of its options."""
    _wanted: int | None
    """How many arguments come before the text. None if the command ends in no text, and only its check is free."""
    _is_a_reply: bool = False
    """A reply or an answer may begin with anything, even with what looks like an option."""
    notices: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._values = [word.value for word in self._words]
        self._options: list[str] = []
        self._has_bare_check = False

    def tokens(self) -> list[str]:
        """As the parser is to get them: the options, `--`, the arguments, and the text as one."""
        positions: list[str] = []
        at = 0
        while at < len(self._values):
            value, is_complete = self._values[at], len(positions) == self._wanted
            if value == "--" and is_complete:
                self._note_second_separator(self._words[at + 1 :])
                at += 1
                break
            if value == "--":
                at += 1
            elif self._is_option(value, is_complete):
                at += self._read_option(at)
                check_count_of_options(len(self._options))
            elif not is_complete:
                positions.append(value)
                at += 1
            else:
                self._note_options_in_text(self._words[at:])
                break
        text = [text_of(self._line, self._words[at:])] if self._words[at:] else []
        return [*self._options, "--", *positions, *text]

    def _is_option(self, value: str, text_may_begin: bool) -> bool:
        """An unknown one counts too, so that the parser refuses it."""
        name = with_plain_dashes(value).partition("=")[0]
        if name in self._takes_value or (value[:1] == "-" and not text_may_begin):
            return True
        if not (name[:1] == "-" and name.lstrip("-")[:1].isalpha()) or any(map(str.isspace, name)):
            return False
        return not self._is_a_reply or (name.startswith("--") and nearest(name, self._takes_value, 0.75) is not None)

    def _read_option(self, at: int) -> int:
        """Returns how many words it took."""
        word, later = self._values[at], self._values[at + 1 :]
        name, equals, attached = word.partition("=")
        if (plain := with_plain_dashes(name)) != name and plain in self._takes_value:
            raise UsageError(f"{name} starts with a typographic dash", f"write {plain}")
        if name not in (*self._takes_value, *_HELP):
            guess = nearest(plain, self._takes_value, 0.75)
            advice = f"did you mean {guess}?" if guess else "--help lists them."
            raise UsageError(f"there is no option {name[:60]}", f"{advice} If it is text, put -- before the text")
        if not self._takes_value.get(name):
            self._options.append(word)
            return 1
        if word == "--check":
            return 1 + self._read_check(at + 1)
        if not equals and (not later or later[0] == "--" or later[0] in self._takes_value):
            raise UsageError(f"{name} needs a value", "give one, and check that no variable in the command is unset")
        given = [attached, *later[:_MOST_TOOL_WORDS]] if equals else later[:_MOST_TOOL_WORDS]
        value, used = _read_tools(given) if name == "--tools" else (given[0], 1)
        self._note_unit(name, value, given[used : used + 1])
        if (
            name in _COMMANDS
            and not self._words[at + (not equals)].quoted
            and self._text_follows(at + used + (not equals))
        ):
            self.notices.append(f"{name} is `{value:.80}` alone; for a longer command, quote it twice: {name} \"'…'\"")
        self._options.append(f"{name}={value}")
        return used + (not equals)

    def _text_follows(self, at: int) -> bool:
        return at < len(self._values) and self._values[at].partition("=")[0] not in (*self._takes_value, "--", "-")

    def _read_check(self, start: int) -> int:
        """Returns how many words the check has. Unless it is quoted as one, it runs up to `--`."""
        words = self._words[start : start + self._size_of_check(start)]
        if inside := self._own_options(words):
            raise UsageError(
                f"{inside[0]} could be part of the check, or an option of this command",
                f"put {inside[0]} before --check; if it is the check's own, {_QUOTE_THE_CHECK}",
            )
        self._options.append(f"--check={text_of(self._line, words)}")
        self._has_bare_check = bool(words) and not (len(words) == 1 and words[0].quoted)
        return len(words)

    def _size_of_check(self, start: int) -> int:
        later, takes_text = self._values[start:], self._wanted is not None
        is_one_word = len(later) == 1 or (bool(later) and self._words[start].quoted)
        if is_one_word and later[0] != "--" and not (takes_text and self._text_follows(start + 1)):
            return 1
        if "--" in later:
            return later.index("--")
        if "--each" in self._options or not takes_text:  # No text can follow, so the check runs to the end.
            return len(later) - 1 if later[-1:] == ["--json"] and not takes_text else len(later)
        hint = "put --each before --check" if "--each" in later else "put -- before the task"
        raise UsageError("cannot tell where --check ends and the task begins", hint)

    def _own_options(self, words: list[Word]) -> list[str]:
        names = (with_plain_dashes(it.value).partition("=")[0] for it in words if self._line[it.start] not in "'\"")
        return [name for name in names if name in self._takes_value and name.startswith("--")]

    def _note_options_in_text(self, words: list[Word]) -> None:
        if found := self._own_options(words):
            ways = "as an option it goes before the text, and -- there says that all the rest is text"
            self.notices.append(f"{found[0]} is read as part of the text; {ways}")

    def _note_second_separator(self, words: list[Word]) -> None:
        if self._has_bare_check and any(word.value == "--" and not word.quoted for word in words):
            self.notices.append(f"the task begins after the first --; if that one is the check's, {_QUOTE_THE_CHECK}")

    def _note_unit(self, name: str, value: str, following: list[str]) -> None:
        unit = "".join(following).lower()
        stray = f"and {unit!r} as part of the text"
        if name in _DURATIONS and value.replace(".", "", 1).isdecimal() and unit in SPELLINGS:
            meant = f"for {value} {unit}, write {name} {value}{unit[0]}"
            self.notices.append(f"{name} {value} is read as {value} seconds, {stray}; {meant}")
        if name in _AMOUNTS and unit in ("usd", "dollar", "dollars", "cents", "$"):
            self.notices.append(f"{name} {value} is read as US dollars, {stray}; give only the number")


def _read_tools(words: list[str]) -> tuple[str, int]:
    try:
        return read_tools(words)
    except CommandError as error:
        raise UsageError(error.message, error.hint) from None
