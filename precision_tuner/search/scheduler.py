"""Get each candidate a trial, from an earlier run or from the workers, and keep the best one for each plan."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from precision_tuner.accuracy.cases import Reference
from precision_tuner.formats.job import Job
from precision_tuner.formats.plan import Plan
from precision_tuner.search.choice import Goal
from precision_tuner.system.errors import InputError, MachineError
from precision_tuner.trials.evaluator import Evaluator
from precision_tuner.trials.study import Study
from precision_tuner.trials.trial import Candidate, Trial


class TrialScheduler:
    def __init__(self, job: Job, evaluator: Evaluator, reference: Reference, open_study: Callable[[], Study]) -> None:
        """`open_study` needs a started worker, so it is called as late as can be."""
        self.job, self.goal, self.evaluator, self.reference = job, Goal.of(job), evaluator, reference
        self._open_study = open_study
        self.steering = [case.name for case in reference.cases if case.role == "search"]  # the cases that choose
        self.trials: dict[Plan, Trial] = {}
        self.notes: list[str] = []
        self.on_scored: Callable[[Trial], None] = lambda _: None

    @cached_property
    def study(self) -> Study:
        study = self._open_study()
        self.evaluator.on_result = study.tell
        return study

    @property
    def winner(self) -> Trial | None:
        return self.goal.choose(self.trials.values(), self.steering)

    def submit(self, candidate: Candidate) -> bool:
        """Whether the search may go on."""
        if len({*self.trials, *self.evaluator.submitted}) >= (most := self.job.max_trials):
            self.notes.append(f"the search stopped after {most} trials; raise max_trials to try more")
            return False
        if candidate.plan in self.evaluator.submitted:
            return True
        if trial := self.study.recall(candidate):
            self.evaluator.progress(f"{candidate.label}: {trial.verdict} (from an earlier run)")
            self.trials[trial.plan] = trial
            self.evaluator.adopt(trial)
        elif not self.study.is_finished:
            self.build(candidate)
        return True

    def build(self, candidate: Candidate) -> None:
        self.study.ask(candidate)
        self.evaluator.submit(candidate, self.reference, time_at_once=self.goal.could_end_with(candidate.plan))

    def collect(self) -> None:
        def on_scored(trial: Trial) -> None:
            self._keep(trial)
            self.on_scored(trial)

        for trial in self.evaluator.collect(self.reference.timed_case, on_scored):
            self._keep(trial)
            self.trials[trial.plan] = self.trials.pop(trial.plan)  # listed as submitted, not as finished

    def run_again(self, candidate: Candidate, engine: Path | None = None) -> Trial:
        if engine:
            self.evaluator.submit(candidate, self.reference, engine=engine)
        else:
            self.build(candidate)
        self.collect()
        return self.trials[candidate.plan]

    def _keep(self, trial: Trial) -> None:
        """A rebuild that fails takes nothing from an engine that this run has timed."""
        before = self.trials.get(trial.plan)
        if not (trial.failure and before and before.latency and before.origin != "recalled"):
            self.trials[trial.plan] = trial

    @property
    def lacks_earlier_trials(self) -> bool:
        """Of a finished search, as when the analysis came out a little differently this time."""
        known = {plan.fingerprint() for plan in self.trials}
        return self.study.is_finished and any(plan not in known for _, plan in self.study.earlier)

    def require_a_build(self) -> None:
        trials = list(self.trials.values())
        if self.evaluator.clock.expired or not trials or not all(trial.failure for trial in trials):
            return
        if all(trial.state == "refused" for trial in trials):
            raise InputError(trials[0].failure)
        raise MachineError(
            f"No candidate could be built and run. {trials[0].candidate.label}: {trials[0].failure}. Try fewer"
            " --workers, a longer build_time_limit, another version of the back end, or another --backend."
        )
