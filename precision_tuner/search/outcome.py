"""What a search found."""

from dataclasses import dataclass

from precision_tuner.accuracy.cases import Case
from precision_tuner.analysis.findings import Findings
from precision_tuner.search.choice import Goal
from precision_tuner.trials.trial import Trial


@dataclass(frozen=True)
class Outcome:
    goal: Goal
    trials: list[Trial]
    winner: Trial | None
    unseen: list[Case]  # the cases that had no say in the choice
    notes: list[str]  # about the search
    risks: list[str]  # about the winner
    interrupted: bool = False
    findings: Findings | None = None  # where ranges were measured
    is_complete: bool = False  # whether every candidate that might have won was tried
    storage: str | None = None  # where the trials are kept
    study: str | None = None  # under which name
