"""Search on some cases, then confirm the winner on the rest."""

from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import get_args

from precision_tuner.accuracy.reference import Case, Reference
from precision_tuner.analysis.findings import Findings
from precision_tuner.backends.emulate import EmulateBackend
from precision_tuner.errors import InputError, MachineError
from precision_tuner.job import Job
from precision_tuner.plan import HALF_PRECISIONS, PinGroup, Plan, Precision
from precision_tuner.search.choice import Goal
from precision_tuner.search.evaluate import Evaluator, Progress
from precision_tuner.search.propose import Proposer
from precision_tuner.search.space import Space
from precision_tuner.search.trial import Candidate, Trial

_SAME_ENGINE = 1.1


@dataclass(frozen=True)
class Outcome:
    goal: Goal
    trials: list[Trial]
    winner: Trial | None
    unseen: list[Case]  # the cases that had no say in the choice
    notes: list[str]  # about the search
    risks: list[str]  # about the winner


def run_search(job: Job, evaluator: Evaluator, reference: Reference, progress: Progress) -> Outcome:
    with ExitStack() as cleanup:
        return _Search(job, evaluator, reference, progress, cleanup).run()


class _Search:
    def __init__(
        self, job: Job, evaluator: Evaluator, reference: Reference, progress: Progress, cleanup: ExitStack
    ) -> None:
        self._job = job
        self._goal = Goal.of(job)
        self._evaluator = evaluator
        self._reference = reference
        self._progress = progress
        self._cleanup = cleanup
        self._trials: dict[Plan, Trial] = {}
        self._predictions: dict[tuple[Plan, str], float] = {}
        self._notes: list[str] = []
        self._rebuilt = False

    def run(self) -> Outcome:
        """Every engine is scored on every case while it is at hand, but only the search cases steer."""
        seen = [case for case in self._reference.cases if case.role == "search"]
        while True:
            findings = Findings(self._evaluator.model, self._reference.gate, seen)
            names = [case.name for case in seen]
            self._explore(findings, names)
            self._require_a_build()
            winner = self._goal.choose(self._trials.values(), names)
            unseen = [case for case in self._reference.cases if case not in seen]
            if winner is None or winner.ratio() <= 1:
                risks = findings.risks(winner.plan) if winner else []
                if not any(case.role == "held back" for case in unseen):
                    risks.append("no sample stayed out of the search to confirm the winner; add more samples")
                if any(trial.gpu_was_busy for trial in self._trials.values()):
                    risks.append("another process was using the GPU, so the latencies may be too high")
                notes = list(dict.fromkeys(self._notes))
                return Outcome(self._goal, list(self._trials.values()), winner, unseen, notes, risks)
            rejecting = winner.worst_case()[0]
            self._progress(f"{rejecting} rejects {winner.candidate.label}, and joins the search")
            seen = [*seen, *(case for case in unseen if case.name == rejecting)]

    def _explore(self, findings: Findings, cases: list[str]) -> None:
        if "fp16" in self._job.precisions:
            self._progress(f"measuring ranges on {len(cases)} sample(s)")
            findings.required_pins("fp16")  # while the workers load
        space = Space(findings, self._precisions, self._gaps)
        proposer = Proposer(space, self._goal, cases, self._trials, self._predict)
        batch = proposer.seeds()
        while batch or (batch := proposer.next_batch(self._evaluator.width)):
            room = self._job.max_trials - len(self._trials)
            for trial in self._evaluator.evaluate(batch[:room], self._reference, self._progress):
                self._trials[trial.plan] = trial
            if len(batch) > 1 and self._evaluator.width > 1:
                self._rebuild_if_disturbed(cases)
            if self._evaluator.clock.expired:
                self._notes.append("the search stopped at its time limit; raise --time-limit to try more")
                return
            if len(batch) > room:
                self._notes.append(
                    f"the search stopped after {self._job.max_trials} trials; raise max_trials to try more"
                )
                return
            batch = []
        if proposer.gave_up:
            self._notes.append("the search left some combinations of pins unscreened")

    def _require_a_build(self) -> None:
        trials = list(self._trials.values())
        if self._evaluator.clock.expired or not all(trial.failure for trial in trials):
            return
        if all(trial.model_at_fault for trial in trials):
            raise InputError(trials[0].failure)
        raise MachineError(
            f"No candidate could be built and run. {trials[0].candidate.label}: {trials[0].failure}. Try fewer"
            " --workers, a longer build_time_limit, another version of the back end, or another --backend."
        )

    def _rebuild_if_disturbed(self, cases: list[str]) -> None:
        """A weakly typed builder picks fp32 or half by timing both, and other builds on the GPU can mislead it.

        The sign is a half-precision engine with TF32's speed and error. One such is built again, alone.
        """
        full = self._trials.get(Plan("tf32"))
        if (
            self._rebuilt
            or full is None
            or full.failure
            or self._evaluator.environment.lowering != "builder-constraints"
        ):
            return
        passing = [trial for trial in self._trials.values() if trial.plan.is_half and trial.ratio(cases) <= 1]
        if not passing or any(self._goal.cost(trial) * _SAME_ENGINE < self._goal.cost(full) for trial in passing):
            return
        suspect = min(passing, key=lambda trial: len(trial.plan.pinned))
        if suspect.ratio(cases) <= full.ratio(cases) * _SAME_ENGINE:
            self._rebuilt = True
            self._progress(f"{suspect.candidate.label} behaves like tf32, so it is built again alone")
            (again,) = self._evaluator.evaluate([suspect.candidate], self._reference, self._progress)
            if again.ratio(cases) <= 1 and self._goal.cost(again) < self._goal.cost(suspect):
                self._trials[again.plan] = again

    @cached_property
    def _precisions(self) -> list[Precision]:
        lacks: dict[str, str] = {"best": "this release does not search INT8 or mix fp16 with bf16"}
        lacks.update(self._evaluator.environment.lacks.items())
        skipped = [f"{name} skipped: {lacks[name]}" for name in self._job.precisions if name in lacks]
        precisions = [name for name in get_args(Precision) if name in self._job.precisions and name not in lacks]
        if not precisions:
            raise InputError(f"No precision is left to try ({'; '.join(skipped)}). Add fp16 or fp32 to --precisions.")
        self._notes += skipped
        return precisions

    @cached_property
    def _gaps(self) -> dict[Precision, PinGroup]:
        gaps = {}
        for precision in filter(HALF_PRECISIONS.__contains__, self._precisions):
            if nodes := self._evaluator.nodes_without_kernel(precision):
                operators = ", ".join(sorted({self._evaluator.model.nodes[name].op_type for name in nodes}))
                why = f"{self._evaluator.backend.name} has no {precision} kernel for {operators}"
                gaps[precision] = PinGroup(nodes, why)
                self._notes.append(f"{why}: those nodes stay in fp32")
        return gaps

    @cached_property
    def _emulator(self) -> Evaluator:
        real = self._evaluator
        if not real.backend.uses_gpu:
            return real
        return self._cleanup.enter_context(
            closing(Evaluator(EmulateBackend(), real.model, real.profile, real.clock, 1))
        )

    def _predict(self, candidate: Candidate, case: str) -> float:
        """An emulation that fails to run rules nothing out."""
        key = (candidate.plan, case)
        if key not in self._predictions:
            self._progress(f"{candidate.label}: screening by emulation")
            one_case = replace(self._reference, cases=[one for one in self._reference.cases if one.name == case])
            (trial,) = self._emulator.evaluate([candidate], one_case, lambda _: None)
            self._predictions[key] = 0 if trial.failure else trial.ratio()
        return self._predictions[key]
