"""Keeps an agent's summary as its result when a background command ends after it.

The agent is then given another turn, and its remark on that command would otherwise take the summary's place.
"""

from dataclasses import replace

from box_guest.agents.adapter import Report
from hopd.store.records import Run


class AgentResult:
    def __init__(self, run: Run) -> None:
        """An earlier daemon may have recorded some of the run."""
        self._awaits_subagents = run.background == "agents"
        self._summary = None if self._awaits_subagents else run.result

    def with_its_summary(self, report: Report) -> Report:
        """A turn that used no tool is added to the last. After a tool, or a wait for subagents, the summary is new."""
        if report.used_a_tool:
            self._summary = None
        if report.background is not None:
            self._awaits_subagents = report.background == "agents"
        if not (report.ok and report.result):
            return report
        is_an_addition = self._summary and report.result not in self._summary
        result = f"{self._summary}\n\n{report.result}" if is_an_addition else self._summary or report.result
        self._summary = None if self._awaits_subagents else result
        return replace(report, result=result)
