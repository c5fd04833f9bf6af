"""usage: box-guest ask QUESTION [OPTIONS]

Asks the box's owner, waits, and prints the answer. If this command is killed
the question stays open, and asking it again picks up where it was.

  --options "A,B"   Offer a choice, and print the chosen option
  --text            Take free text (the default)
  --approve         Print yes and exit 0, or print no and exit 1
  --timeout D       Give up after D (90s, 10m, 1h30m), and exit 124
  --default X       At the timeout, print X and exit 0 instead

Any other failure exits 2.
"""

import os

from box_guest.commands.calls import call, show
from box_guest.protocol import options
from box_guest.protocol.durations import SPELLINGS, format_duration, parse_duration
from box_guest.protocol.failure import CommandError

_KINDS = {"--options": "choice", "--text": "text", "--approve": "approve"}


def read_choices(words: list[str]) -> tuple[str, int]:
    """Reads `--options red, green, blue` after ssh has dropped its quotes: a trailing comma means more follows."""
    used = 1
    while used < len(words) and words[used - 1].endswith(",") and not words[used].startswith("--"):
        used += 1
    return " ".join(words[:used]), used


OPTIONS = {
    "--options": read_choices,
    "--text": options.switch,
    "--approve": options.switch,
    "--timeout": options.value,
    "--default": options.value,
}


def run(words: list[str]) -> int:
    parsed = options.parse(words, OPTIONS)
    option_values = parsed.options
    text = words[parsed.start : parsed.end]
    stray = [word for word in text if word in OPTIONS]
    if stray and not parsed.literal:
        raise CommandError(f"{stray[0]} is in the middle of the question", "quote the question and each value")
    kinds = [kind for option, kind in _KINDS.items() if option in option_values] or ["text"]
    if len(kinds) > 1:
        raise CommandError("a question has one kind", "use one of --options, --text and --approve")
    choices = [choice.strip() for choice in option_values.get("--options", "").split(",") if choice.strip()]
    default = _default(option_values, choices)
    try:
        timeout = parse_duration(option_values["--timeout"]) if "--timeout" in option_values else None
    except ValueError as error:
        raise CommandError(str(error), "correct --timeout") from None
    if timeout == 0:
        raise CommandError("--timeout cannot be 0", "give a duration, or leave it out to wait for ever")

    # In `--timeout 10 minutes`, the unit becomes the first word of the question.
    if option_values.get("--timeout", "").isdecimal() and text and text[0].lower() in SPELLINGS:
        meant = f"{option_values['--timeout']}{text[0][0].lower()}"
        show(2, f"box-guest: --timeout is read as seconds, and {text[0]!r} as part of the question; or write {meant}\n")

    question = " ".join(text)
    if question == "-":
        with open(0, errors="replace", closefd=False) as stdin:
            question = stdin.read(1024 * 1024)
    run = os.environ.get("HOPBOX_RUN")
    reply = call(
        "ask",
        question=question,
        kind=kinds[0],
        options=choices,
        timeout=timeout,
        run=run,
        has_default=default is not None,
        default=default,
    )
    if reply["answer"] is None:
        if default is None:
            raise CommandError(f"no answer came within {format_duration(timeout or 0)}", "ask again, or go on", 124)
        show(2, "box-guest: no answer came in time, so this is the default\n")
        show(1, default + "\n")
        return 0
    show(1, reply["answer"] + "\n")
    # Collect the answer only after printing it, so that if this command dies first, asking again still gets it.
    call("ask.collect", id=reply["id"])
    was_refused = kinds == ["approve"] and reply["answer"] != "yes"
    return 1 if was_refused else 0


def _default(option_values: dict[str, str], choices: list[str]) -> str | None:
    """Returns the value of --default. If there are choices, it must be one of them, and is spelt as that one is."""
    default = option_values.get("--default")
    if default is not None and "--approve" in option_values:
        raise CommandError("--approve takes no default, since silence never approves", "leave out --default")
    if default is None or not choices:
        return default
    if default in choices:
        return default
    for choice in choices:
        if choice.casefold() == default.strip().casefold():
            return choice
    raise CommandError(f"the default {default!r} is not among the options", f"use one of {', '.join(choices)}")
