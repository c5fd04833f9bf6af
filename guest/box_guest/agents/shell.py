"""No agent at all: the task is a shell command, and its output is only text."""

from collections.abc import Iterator

from box_guest.agents.adapter import Assignment, Event, Launch, Report, Step


class Shell:
    credentials: tuple[str, ...] = ()
    prints_events = False

    def launch(self, assignment: Assignment, folder: str) -> Launch:
        return Launch(["sh", "-c", 'exec bash "$0" 2>&1', f"{folder}/task"], "", files={"task": assignment.task})

    def conversation_files(self, conversation: str) -> list[str]:
        return []

    def is_heartbeat(self, event: Event) -> bool:
        return False

    def report(self, event: Event) -> Report | None:
        return None

    def steps(self, event: Event) -> Iterator[Step]:
        return iter(())


ADAPTER = Shell()
