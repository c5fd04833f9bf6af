TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection

_LONGEST_REPORT = 600


class CommandError(Exception):
    def __init__(self, message: str, hint: str, exit_status: int = 2) -> None:
        super().__init__(f"{message} — {hint}" if hint else message)
        self.message, self.hint, self.exit_status = message, hint, exit_status

    def report_to_the_daemon(self) -> int:
        """Ends stderr with a line of JSON, for a command that the daemon runs. Returns the exit status."""
        import json
        import sys

        failure = {"message": self.message[:_LONGEST_REPORT], "hint": self.hint[:_LONGEST_REPORT]}
        sys.stderr.write(f"\n{json.dumps({'failure': failure})}\n")
        return self.exit_status

    @classmethod
    def unknown(cls, what: str, word: str, choices: "Collection[str]") -> "CommandError":
        from box_guest.protocol.text import nearest

        match = nearest(word, choices)
        return cls(f"there is no {what} {word!r}", f"did you mean {match}?" if match else f"use {', '.join(choices)}")
