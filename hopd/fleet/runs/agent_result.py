"""Keeps an agent's summary as its result when a background command ends after it.

The agent is then given another turn, and its remark on that command would otherwise take the summary's place.
"""

from dataclasses import replace

from box_guest.agents.adapter import Report
from hopd.store.records import Run


class AgentResult:
    def __init__(self, run: Run) -> None:
        """Starts from the run's record, since an earlier daemon may have recorded some of the run."""
        self._awaits_subagents = run.background == "agents"
        self._summary = None if self._awaits_subagents else run.result

    def with_its_summary(self, report: Report) -> Report:
        """Returns the report, with the agent's earlier summary put before its result if that summary still stands.

        The result of a turn that used no tool is appended to the summary. Once the agent has used a tool, or has waited
        for subagents, its next result is a new summary.
        """
        if report.used_a_tool:
            self._summary = None
        if report.background is not None:
            self._awaits_subagents = report.background == "agents"
        if not (report.ok and report.result):
            return report
        if not self._summary:
            result = report.result
        elif report.result in self._summary:
            result = self._summary
        else:
            result = f"{self._summary}\n\n{report.result}"
        self._summary = None if self._awaits_subagents else result
        return replace(report, result=result)
