"""The error with which a `box-guest` command fails."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection

_LONGEST_REPORT = 600


class CommandError(Exception):
    """A failure to show to the user. The message says what went wrong, and the hint says what to do next."""

    def __init__(self, message: str, hint: str, exit_status: int = 2) -> None:
        super().__init__(f"{message} — {hint}" if hint else message)
        self.message = message
        self.hint = hint
        self.exit_status = exit_status

    def report_to_the_daemon(self) -> int:
        """Writes the error to stderr as a last line of JSON, and returns the exit status.

        A command that the daemon runs reports its failure in this way.
        """
        import json
        import sys

        failure = {"message": self.message[:_LONGEST_REPORT], "hint": self.hint[:_LONGEST_REPORT]}
        sys.stderr.write(f"\n{json.dumps({'failure': failure})}\n")
        return self.exit_status

    @classmethod
    def unknown(cls, what: str, word: str, choices: "Collection[str]") -> "CommandError":
        """Returns an error for a word that is not among `choices`. The hint names the nearest choice, or lists all."""
        from box_guest.protocol.text import nearest

        match = nearest(word, choices)
        hint = f"did you mean {match}?" if match else f"use {', '.join(choices)}"
        return cls(f"there is no {what} {word!r}", hint)
