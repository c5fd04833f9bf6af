"""A second agent's review of a task's branch."""

from enum import StrEnum
from typing import Annotated

from pydantic import Field

from hopd.api.fields import BoxName, Reply, Request


class ReviewVerdict(StrEnum):
    APPROVED = "approved"
    CHANGES_REQUESTED = "changes requested"
    NOT_REVIEWED = "not reviewed"


class ReviewOptions(Request):
    review: bool = False
    """Have a second agent review the checked branch."""
    review_with: str | None = None
    """The reviewer, as AGENT or AGENT:MODEL. By default, the task's own."""
    review_endpoint: str | None = None
    """The reviewer's model server. By default, the task's own."""


class StartReview(Request):
    """Have a second agent review a finished task"""

    box: BoxName
    reviewer: Annotated[str | None, Field(validation_alias="with")] = None
    """The reviewer, as AGENT or AGENT:MODEL. By default, the task's own."""
    endpoint: str | None = None
    """The reviewer's model server. By default, the task's own."""


class Finding(Reply):
    file: str | None
    line: int | None
    text: str

    def in_words(self) -> str:
        place = f"{self.file}:{self.line}" if self.file and self.line else self.file
        return f"{place}: {self.text}" if place else self.text


class Review(Reply):
    verdict: ReviewVerdict
    findings: list[Finding] = []
    summary: str = ""
    """The reviewer's own words, or else why there is no verdict."""
    commit: str | None = None
    """The commit that was reviewed."""
    agent: str | None = None
    run: int | None = None
    """The number of the reviewer's run, for `log --run`."""
    later_failure: str = ""
    """Why a later review gave no verdict, so that this one still stands."""

    def in_words(self) -> str:
        if self.verdict is ReviewVerdict.NOT_REVIEWED:
            return f"not reviewed: {self.summary}"
        count = len(self.findings)
        findings = f", with {count} finding{'s' if count > 1 else ''}" if count else ""
        return f"{self.verdict} by {self.agent}{findings}"
