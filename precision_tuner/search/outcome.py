"""What a search found."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from precision_tuner.accuracy.cases import Case
from precision_tuner.accuracy.confidence import unsure_shares
from precision_tuner.analysis.findings import Findings
from precision_tuner.lowering.types import with_inner_pins
from precision_tuner.search.choice import REBUILD_NOISE, Goal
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


def risks_of(trials: Iterable[Trial], winner: Trial | None, unseen: list[Case], findings: Findings) -> Iterator[str]:
    if winner and winner.plan.is_half:
        pinned = with_inner_pins(findings.model, winner.plan).pinned
        if not findings.regions.within(findings.model.nodes.keys() - pinned):
            yield "every node that computes is pinned, so this is no faster than fp32 or TF32"
    if winner:
        yield from findings.coverage.cautions(winner.plan)
        yield from unsure_shares(findings.all_cases, winner.checks)
    if winner and winner.engine and winner.ratio() * REBUILD_NOISE > 1:
        yield (
            f"its worst error is {winner.ratio():.0%} of the limit, so other inputs or a rebuild may exceed it;"
            " add samples, and ship the engine that was measured"
        )
    if not any(case.role == "held back" for case in unseen):
        yield "no sample stayed out of the search to confirm the winner; add more samples"
    if any(trial.gpu_was_busy for trial in trials):
        yield "another process was using the GPU, so the latencies may be too high"
