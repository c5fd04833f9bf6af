"""Reads a command's options and arguments from the line that ssh delivered.

ssh has dropped the user's quotes, so a task or a check arrives as bare words among the options. A line that cannot be
meant is refused. One that has two meanings is read in the documented one, with a notice.
"""

from typing import Any

from box_guest.protocol.durations import SPELLINGS
from box_guest.protocol.failure import CommandError
from box_guest.protocol.options import with_plain_dashes
from box_guest.protocol.text import nearest
from box_guest.protocol.tools import read_tools
from hopd.api.fields import MOST_VALUES, Door
from hopd.api.operation import Operation
from hopd.api.parameters import Parameter, parameters_of
from hopd.core.errors import UsageError, key_of
from hopd.doors.cli.help import HELP_FLAGS, PROGRAM
from hopd.doors.words import Word, text_of

JSON_FLAG = "--json"
_DURATIONS = ("--timeout", "--answer-within", "--stall")
_AMOUNTS = ("--max-cost", "--batch-cost")
_COMMANDS = ("--setup", "--then")
_MOST_TOOL_WORDS = 256
_LIKENESS = 0.75
_QUOTE_THE_CHECK = "quote the check twice, as in --check \"'make test'\""


class CommandLine:
    """One command's words, after its name. `read` fills in the public attributes."""

    def __init__(self, operation: Operation, line: str, words: list[Word]) -> None:
        self.values: dict[str, Any] = {}
        """The request's fields by their keys, still as text."""
        self.notices: list[str] = []
        self.wants_json = False
        self.wants_help = False

        self._operation = operation
        self._line = line
        self._words = words
        self._texts = [word.value for word in words]
        self._parameters = parameters_of(operation.request, Door.CLI)
        self._options = {flag: parameter for parameter in self._parameters for flag in parameter.flags}
        self._flags = [*self._options, JSON_FLAG]
        last_argument = self._arguments[-1].argument if self._arguments else None
        self._free_text = last_argument if last_argument and last_argument.is_free_text else None
        self._option_count = 0
        self._has_bare_check = False

    @property
    def _arguments(self) -> list[Parameter]:
        """The parameters that are given by position, less any whose place an option has taken so far."""
        by_position = [(parameter, parameter.argument) for parameter in self._parameters if parameter.argument]
        return [parameter for parameter, argument in by_position if argument.gives_way_to not in self.values]

    def read(self) -> None:
        arguments = self._read_up_to_the_text() if self._free_text else self._read_all()
        if not self.wants_help:
            self._assign(arguments)

    def _read_all(self) -> list[str]:
        """Reads a command that ends in no free text, and returns its arguments. After `--` all words are those."""
        arguments: list[str] = []
        index = 0
        while index < len(self._texts):
            word = self._texts[index]
            if word == "--":
                return arguments + self._texts[index + 1 :]
            if self._is_option(word, text_may_begin=False):
                index += self._read_option(index)
                if word == "--check" and self._texts[index : index + 1] == ["--"]:
                    index += 1  # This one only ends the check.
            else:
                arguments.append(word)
                index += 1
        return arguments

    def _read_up_to_the_text(self) -> list[str]:
        """Reads a command that ends in free text, and returns its arguments, with all of that text as the last."""
        arguments: list[str] = []
        index = 0
        while index < len(self._texts):
            word = self._texts[index]
            text_may_begin = len(arguments) >= len(self._arguments) - 1
            if word == "--":
                index += 1
                if text_may_begin:
                    self._note_second_separator(self._words[index:])
                    break
            elif self._is_option(word, text_may_begin=text_may_begin):
                index += self._read_option(index)
                if len(arguments) >= len(self._arguments):
                    raise UsageError("name a box, or give --label", "use one of the two", field="box")
            elif text_may_begin:
                self._note_options_in_text(self._words[index:])
                break
            else:
                arguments.append(word)
                index += 1
        if index < len(self._words):
            arguments.append(text_of(self._line, self._words[index:]))
        return arguments

    def _assign(self, arguments: list[str]) -> None:
        for parameter in self._arguments:
            if parameter.is_list:
                self.values[parameter.key] = arguments
                arguments = []
            elif arguments:
                self.values[parameter.key] = arguments.pop(0)
            elif (parameter.is_required or parameter.gives_way) and not self.values.get(
                "each"
            ):  # With --each, the tasks come on stdin.
                raise UsageError(f"{self._operation.name} needs {parameter.name_in(Door.CLI)}", self._see_help)
        if arguments:
            self._refuse_surplus(arguments)

    def _refuse_surplus(self, surplus: list[str]) -> None:
        """The words are not quoted back, in case one is a secret."""
        name = self._operation.name
        content = next((parameter.from_stdin for parameter in self._parameters if parameter.is_always_on_stdin), None)
        if content is None:
            raise UsageError(f"there are too many words after {name}", self._see_help)
        if surplus != ["-"]:
            raise UsageError(
                f"there are too many words after {name}: {content.what} goes on stdin",
                'add < FILE, or start the line with printf %s "$VALUE" |',
            )

    @property
    def _see_help(self) -> str:
        return f"see {PROGRAM} {self._operation.name} --help"

    def _is_option(self, word: str, *, text_may_begin: bool) -> bool:
        """An unknown option counts too, so that it is refused and not taken for an argument."""
        name = with_plain_dashes(word).partition("=")[0]
        if name in self._flags:
            return True
        if not text_may_begin:
            return word.startswith("-") and word != "-"
        is_one_word = not any(character.isspace() for character in name)
        if not (name.startswith("-") and name.lstrip("-")[:1].isalpha() and is_one_word):
            return False
        if self._free_text and self._free_text.may_look_like_an_option:
            return name.startswith("--") and nearest(name, self._flags, _LIKENESS) is not None
        return True

    def _read_option(self, index: int) -> int:
        """Reads the option at that index, and returns how many words it took."""
        self._option_count += 1
        if self._option_count > MOST_VALUES:
            raise UsageError(f"a command may have {MOST_VALUES} options", "give fewer")
        word = self._texts[index]
        flag, attached = self._split(word)
        if flag in HELP_FLAGS:
            self.wants_help = True
            return 1
        if word == JSON_FLAG:
            self.wants_json = True
            return 1
        parameter = self._option_named(flag)
        if parameter.is_switch:
            self.values[parameter.key] = True if attached is None else attached
            return 1
        if word == "--check":
            return 1 + self._read_check(index + 1)
        if word == "--search" and self._text_follows(index + 1):
            return 1 + self._read_words(parameter, index + 1)
        return self._read_value(parameter, index, attached)

    def _read_words(self, parameter: Parameter, start: int) -> int:
        """Takes all the words up to the next option as one value, and returns how many they are."""
        end = start
        while self._text_follows(end):
            end += 1
        self._set(parameter, " ".join(self._texts[start:end]))
        return end - start

    def _split(self, word: str) -> tuple[str, str | None]:
        """Returns the word's flag, and the value that is attached to it, as in --size=small or -wshop."""
        flag, equals, attached = word.partition("=")
        short_option = self._options.get(word[:2])
        if len(flag) > 2 and short_option and not short_option.is_switch and not self._free_text:
            return word[:2], word[2:]
        return flag, attached if equals else None

    def _option_named(self, flag: str) -> Parameter:
        if flag in self._options:
            return self._options[flag]
        if flag == JSON_FLAG:
            raise UsageError(f"{JSON_FLAG} takes no value", "write it alone")
        plain = with_plain_dashes(flag)
        if plain in self._flags:
            raise UsageError(f"{flag} starts with a typographic dash", f"write {plain}")
        guess = nearest(plain, self._flags, _LIKENESS)
        hint = f"did you mean {guess}?" if guess else "--help lists them."
        if self._free_text:
            hint += " If it is text, put -- before the text"
        raise UsageError(f"there is no option {flag[:60]}", hint)

    def _read_value(self, parameter: Parameter, index: int, attached: str | None) -> int:
        """Reads the value of the option at that index, and returns how many words the two took."""
        flag = parameter.flags[0]
        candidates = self._texts[index + 1 : index + 1 + _MOST_TOOL_WORDS]
        if attached is not None:
            candidates.insert(0, attached)
        elif not candidates or candidates[0] == "--" or candidates[0] in self._flags:
            hint = "give one, and check that no variable in the command is unset"
            raise UsageError(f"{flag} needs a value", hint, field=parameter.key)
        value, count = _read_tools(candidates) if flag == "--tools" else (candidates[0], 1)
        first_word = index + 1 if attached is None else index
        end = first_word + count
        if self._free_text:
            self._note_stray_unit(flag, value, self._texts[end : end + 1])
            if flag in _COMMANDS and not self._words[first_word].quoted and self._text_follows(end):
                advice = f"for a longer command, quote it twice: {flag} \"'…'\""
                self.notices.append(f"{flag} is `{value:.80}` alone; {advice}")
        self._set(parameter, value)
        return end - index

    def _set(self, parameter: Parameter, value: str) -> None:
        if parameter.is_list:
            self.values.setdefault(parameter.key, []).append(value)
        elif parameter.key in self.values:
            raise UsageError(f"{parameter.flags[0]} is given twice", "give it once", field=parameter.key)
        else:
            self.values[parameter.key] = value

    def _text_follows(self, index: int) -> bool:
        return index < len(self._texts) and self._texts[index].partition("=")[0] not in (*self._flags, "--", "-")

    def _read_check(self, start: int) -> int:
        """Returns how many words the check has. Unless it is quoted as one, it runs up to `--`."""
        words = self._words[start : start + self._size_of_check(start)]
        if inside := self._own_options(words):
            raise UsageError(
                f"{inside[0]} could be part of the check, or an option of this command",
                f"put {inside[0]} before --check; if it is the check's own, {_QUOTE_THE_CHECK}",
                field=key_of("--check"),
            )
        self._set(self._options["--check"], text_of(self._line, words))
        is_quoted = len(words) == 1 and words[0].quoted
        self._has_bare_check = bool(words) and not is_quoted
        return len(words)

    def _size_of_check(self, start: int) -> int:
        later = self._texts[start:]
        is_one_word = len(later) == 1 or (bool(later) and self._words[start].quoted)
        may_go_on = self._free_text is not None and self._text_follows(start + 1)
        if is_one_word and later[0] != "--" and not may_go_on:
            return 1
        if "--" in later:
            return later.index("--")
        # Where no text can follow, the check runs to the end of the line.
        if self._free_text is None:
            return len(later) - 1 if later[-1:] == [JSON_FLAG] else len(later)
        if self.values.get("each"):
            return len(later)
        hint = "put --each before --check" if "--each" in later else "put -- before the task"
        raise UsageError("cannot tell where --check ends and the task begins", hint)

    def _own_options(self, words: list[Word]) -> list[str]:
        """Returns this command's long options that stand unquoted among the words."""
        bare_words = (word.value for word in words if self._line[word.start] not in "'\"")
        names = (with_plain_dashes(word).partition("=")[0] for word in bare_words)
        return [name for name in names if name.startswith("--") and name in self._flags]

    def _note_options_in_text(self, words: list[Word]) -> None:
        if options := self._own_options(words):
            ways = "as an option it goes before the text, and -- there says that all the rest is text"
            self.notices.append(f"{options[0]} is read as part of the text; {ways}")

    def _note_second_separator(self, words: list[Word]) -> None:
        if self._has_bare_check and any(word.value == "--" and not word.quoted for word in words):
            self.notices.append(f"the task begins after the first --; if that one is the check's, {_QUOTE_THE_CHECK}")

    def _note_stray_unit(self, flag: str, value: str, following: list[str]) -> None:
        """Notices `--timeout 10 minutes`, where the unit has become the first word of the task."""
        unit = "".join(following).lower()
        stray = f"and {unit!r} as part of the text"
        if flag in _DURATIONS and value.replace(".", "", 1).isdecimal() and unit in SPELLINGS:
            meant = f"for {value} {unit}, write {flag} {value}{unit[0]}"
            self.notices.append(f"{flag} {value} is read as {value} seconds, {stray}; {meant}")
        if flag in _AMOUNTS and unit in ("usd", "dollar", "dollars", "cents", "$"):
            self.notices.append(f"{flag} {value} is read as US dollars, {stray}; give only the number")


def _read_tools(words: list[str]) -> tuple[str, int]:
    try:
        return read_tools(words)
    except CommandError as error:
        raise UsageError(error.message, error.hint, field="tools") from None
