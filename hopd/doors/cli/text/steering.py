"""The text of the commands that correct a run."""

from hopd.api import steering
from hopd.api.boxes import BoxView
from hopd.doors import rendering
from hopd.doors.cli.text.screen import Screen, presenter

_FILES_SHOWN = 5
_LONGEST_SUBJECT = 48


@presenter
def say(screen: Screen, request: steering.Say, said: steering.Said) -> str:
    news = {
        "given": f"the agent of {said.box} has your message",
        "waiting": f"your message is stored, and the agent of {said.box} gets it next",
        "follow-up": f"{said.box} was not at work, and goes on with your message",
    }
    return f"{news[said.delivery]}; follow it with: log {said.box} --follow\n"


@presenter
def list_steps(screen: Screen, request: steering.ListSteps, steps: list[steering.ToolCallView]) -> str:
    if not steps:
        screen.terminal.complain("No steps yet.\n")
        return ""
    rows = ((step.number, step.tool, _on_one_line(step.subject), _files_of(step)) for step in steps)
    return rendering.table(("STEP", "TOOL", "CALL", "CHANGED"), rows, screen.width)


def _on_one_line(subject: str) -> str:
    words = " ".join(subject.split())
    return words if len(words) <= _LONGEST_SUBJECT else words[: _LONGEST_SUBJECT - 1] + "…"


def _files_of(step: steering.ToolCallView) -> str:
    if step.files is None:
        return "(not recorded)"
    more = f" and {step.file_count - _FILES_SHOWN} more" if step.file_count > _FILES_SHOWN else ""
    return ", ".join(step.files[:_FILES_SHOWN]) + more


@presenter
def rewind(screen: Screen, request: steering.Rewind, box: BoxView) -> str:
    return f"{box.name}\n"


@presenter
def read_conversation(screen: Screen, request: steering.ReadConversation, file: steering.SessionFile) -> bytes:
    screen.call.advise(f"save it as {file.conversation}.jsonl, where the agent keeps its sessions, and resume that id")
    return file.content.encode()
