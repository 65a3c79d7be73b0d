"""The rule that picks the winner."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Literal

from precision_tuner.job import Job
from precision_tuner.search.trial import Trial

ACCURACY_TIE = 2.0
LATENCY_TIE = 1.03  # rebuilding one policy moves its latency about this much


@dataclass(frozen=True)
class Goal:
    target_ms: float | None = None
    statistic: Literal["median", "p99"] = "median"
    objective: Literal["accurate", "fastest"] = "fastest"

    @classmethod
    def of(cls, job: Job) -> "Goal":
        default: Literal["accurate", "fastest"] = "fastest" if job.target_latency is None else "accurate"
        return cls(job.target_latency, job.latency_statistic, job.objective or default)

    def cost(self, trial: Trial) -> float:
        """Milliseconds, or the guessed work where nothing is timed."""
        if trial.latency is None:
            return math.inf if trial.failure else trial.candidate.work
        return trial.latency.p99_ms if self.statistic == "p99" else trial.latency.median_ms

    def meets_target(self, trial: Trial) -> bool:
        return self.target_ms is None or self.cost(trial) <= self.target_ms

    def choose(self, trials: Iterable[Trial], cases: Collection[str] | None = None) -> Trial | None:
        """The best trial that passes on `cases` and meets the target. Among equals, the one that changes least."""
        pool = [trial for trial in trials if trial.ratio(cases) <= 1 and self.meets_target(trial)]
        if not pool:
            return None
        criteria = [(self.cost, LATENCY_TIE), (lambda trial: trial.ratio(cases), ACCURACY_TIE)]
        for measure, tie in criteria if self.objective == "fastest" else reversed(criteria):
            best = min(map(measure, pool))
            pool = [trial for trial in pool if measure(trial) <= best * tie]
        return min(
            pool,
            key=lambda trial: (
                len(trial.plan.pinned),
                len(trial.plan.masks),
                len(trial.plan.rescaled),
                self.cost(trial),
            ),
        )

    def closest(self, trials: Iterable[Trial]) -> list[Trial]:
        """When none qualifies: the fastest that is accurate enough, and the most accurate that is fast enough."""
        scored = [trial for trial in trials if not trial.failure]
        accurate = [trial for trial in scored if trial.ratio() <= 1]
        fast = [trial for trial in scored if self.meets_target(trial)]
        found = sorted(accurate, key=self.cost)[:1] + sorted(fast, key=Trial.ratio)[:1]
        return found or sorted(scored, key=Trial.ratio)[:1]
