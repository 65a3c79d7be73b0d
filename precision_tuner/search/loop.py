"""Search on some cases, then confirm the winner on the rest."""

import math
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial

from precision_tuner.accuracy.cases import Reference
from precision_tuner.analysis.findings import Findings
from precision_tuner.analysis.rankings import Rankings
from precision_tuner.formats.job import Job
from precision_tuner.formats.plan import Plan
from precision_tuner.search.available import AvailablePrecisions, available_precisions, why_no_int8
from precision_tuner.search.choice import REBUILD_NOISE, Goal
from precision_tuner.search.cliffs import fell_back
from precision_tuner.search.outcome import Outcome
from precision_tuner.search.propose import LIKELY_TO_PASS, Proposer
from precision_tuner.search.space import Configuration, Space
from precision_tuner.search.user_constraints import UserConstraints
from precision_tuner.system.errors import InputError, MachineError
from precision_tuner.trials.evaluator import Evaluator
from precision_tuner.trials.study import Study
from precision_tuner.trials.trial import Candidate, Trial

_FIRST_GUESSES = 2  # more would slow the seeds, whose results make later guesses better
_GRACE = 0.25  # of the time so far


def run_search(
    job: Job, constraints: UserConstraints, evaluator: Evaluator, reference: Reference, open_study: Callable[[], Study]
) -> Outcome:
    """`open_study` needs a started worker, so it is called as late as can be."""
    return _Search(job, constraints, evaluator, reference, open_study).run()


class _Search:
    def __init__(
        self,
        job: Job,
        constraints: UserConstraints,
        evaluator: Evaluator,
        reference: Reference,
        open_study: Callable[[], Study],
    ) -> None:
        self._job = job
        self._open_study = open_study
        self._constraints = constraints
        self._goal = Goal.of(job)
        self._evaluator = evaluator
        self._clock = evaluator.clock
        self._progress = evaluator.progress
        self._reference = reference
        self._seen = [case for case in reference.cases if case.role == "search"]
        self._names = [case.name for case in self._seen]
        self._findings = Findings.of(evaluator.model, reference, self._seen)
        self._rankings = Rankings(
            self._findings.model,
            self._findings.cases,
            evaluator.backend.sums_in_half,
            lambda: self._clock.expired,
            constraints.never_int8,
        )
        self._available: AvailablePrecisions | None = None
        self._proposer: Proposer | None = None
        self._trials: dict[Plan, Trial] = {}
        self._notes = list(constraints.notes)
        self._rebuilt = False
        self._expects_more_builds = False
        self._start = time.monotonic()

    def run(self) -> Outcome:
        """Every engine is scored on every case while it is at hand, but only the search cases steer."""
        try:
            self._open()
            self._explore()
            self._require_a_build()
            while True:
                if rejected := self._rejected_winner():
                    self._take_in_new_cases(rejected)
                    self._explore()
                elif self._lacks_earlier_trials:
                    self._search_anew()
                elif not self._rerun_recalled():
                    return self._outcome()
        except KeyboardInterrupt:
            self._clock.deadline = -math.inf
            self._progress("interrupted: finishing with the engines built so far; interrupt again to quit")
            self._evaluator.stop("interrupted")
            self._collect()
            while self._rejected_winner() or self._rerun_recalled():
                pass
            if self._winner is None:
                raise
            self._notes.append("the search was interrupted, so a faster policy may exist")
            return self._outcome(interrupted=True)

    @property
    def _winner(self) -> Trial | None:
        return self._goal.choose(self._trials.values(), self._names)

    @cached_property
    def _study(self) -> Study:
        study = self._open_study()
        self._evaluator.on_result = study.keep
        return study

    def _open(self) -> None:
        """Ranges are measured while the workers load, and emulation goes on while the first builds start."""
        tries_fp16 = "fp16" in self._job.float_precisions
        if tries_fp16:
            self._progress(f"measuring ranges on {len(self._reference.cases)} input(s)")
            self._findings.guards("fp16")
        if (warm := self._constraints.warm_start) or not tries_fp16 or not self._evaluator.backend.uses_gpu:
            proposer = self._start_proposing()
            if warm:  # first, and with no ranking unless it fails or leaves room for a faster one
                self._try(proposer.space.with_guards(warm))
                if warm.is_edited:  # so that no faster candidate stops it
                    self._collect()
            self._submit(proposer.seeds(screen=False))
            return
        fp16 = self._rankings.in_half(self._findings, "fp16")
        with ThreadPoolExecutor(1) as background:
            try:
                emulated, ranked = background.submit(lambda: fp16.ratio), background.submit(self._rank)
                proposer = self._start_proposing()
                self._submit(proposer.seeds(screen=emulated.done()))
                ranked.result()
            except BaseException:
                self._clock.deadline = -math.inf  # which ends the ranking
                raise
        if not self._take_in_earlier_trials():
            self._submit(proposer.while_building(min(self._evaluator.width, _FIRST_GUESSES), None))
        if self._expects_more_builds and not self._study.is_finished:
            self._evaluator.pool.start(self._evaluator.width)

    def _rank(self) -> None:
        sensitivities = {"fp16": self._rankings.in_half(self._findings, "fp16")}
        if "best" in self._job.precisions and not why_no_int8(self._job, self._evaluator):
            sensitivities["int8"] = self._rankings.in_int8(self._findings)
        for name, sensitivity in sensitivities.items():
            if sensitivity.regions and sensitivity.ratio > LIKELY_TO_PASS:
                self._expects_more_builds = True
                self._progress(f"ranking {len(sensitivity.regions)} regions by their error in {name}")
                self._progress(f"ranked them in {len(sensitivity.ranking)} groups")

    def _start_proposing(self) -> Proposer:
        if self._available is None:
            self._available = available_precisions(
                self._job, self._evaluator, self._reference, forbids_tf32=self._constraints.forbids_tf32
            )
            self._notes += self._available.notes
        space = Space(self._findings, self._rankings, self._available, self._constraints)
        self._proposer = Proposer(space, self._goal, self._names, self._trials)
        return self._proposer

    def _submit(self, configurations: Iterable[Configuration]) -> None:
        assert self._proposer is not None
        for configuration in configurations:
            if len({*self._trials, *self._evaluator.submitted}) >= self._job.max_trials:
                most = self._job.max_trials
                self._notes.append(f"the search stopped after {most} trials; raise max_trials to try more")
                return
            candidate = self._proposer.space.candidate(configuration)
            if candidate.plan not in self._evaluator.submitted:
                self._try(candidate)

    def _try(self, candidate: Candidate) -> None:
        if trial := self._study.recall(candidate):
            self._progress(f"{candidate.label}: {trial.verdict} (from an earlier run)")
            self._trials[trial.plan] = trial
            self._evaluator.adopt(trial)
        elif not self._study.is_finished:
            self._evaluator.submit(candidate, self._reference, time_at_once=self._goal.could_end_with(candidate.plan))

    def _take_in_earlier_trials(self) -> bool:
        """Whether any went beyond the seeds. The order of builds varies, so they might never be proposed again."""
        assert self._proposer is not None
        self._submit(configurations := self._proposer.again(self._study.earlier))
        return bool(configurations)

    def _collect(self) -> None:
        timed_winner = self._winner

        def on_scored(trial: Trial) -> None:
            self._keep(trial)
            evaluator = self._evaluator
            evaluator.stop(f"it cannot beat {trial.candidate.label}", partial(self._goal.outdoes, trial))
            self._stop_stragglers(trial)
            # A failure says enough to use the free workers, without waiting for the rest to be built and timed.
            is_urgent = trial.ratio(self._names) > 1 and self._goal.objective == "fastest" and not self._clock.expired
            if (
                is_urgent
                and self._may_add_builds
                and evaluator.unfinished
                and evaluator.backend.uses_gpu
                and self._proposer
            ):
                self._submit(self._proposer.while_building(evaluator.width - evaluator.unfinished, timed_winner))

        for trial in self._evaluator.collect(self._reference.timed_case, on_scored):
            self._trials[trial.plan] = self._trials.pop(trial.plan, trial)  # listed as submitted, not as finished

    @property
    def _may_add_builds(self) -> bool:
        """Not until a half-precision build has filled the timing cache, or all would time the same kernels."""
        halves = [trial for trial in self._trials.values() if trial.plan.is_half]
        return bool(halves) and not any(trial.qualifies() for trial in halves)

    def _stop_stragglers(self, trial: Trial) -> None:
        """Once a pinned engine passes, one that only shows what plain half precision does gets little more time."""
        evaluator, plan = self._evaluator, trial.plan
        if not trial.qualifies() or not plan.is_half or self._goal.objective != "fastest" or self._goal.target_ms:
            return
        assert self._proposer is not None
        hopeless = self._proposer.not_worth_waiting_for(trial)
        evaluator.stop(f"it is unlikely to beat {trial.candidate.label}", hopeless.__contains__)
        plain = self._proposer.space.candidate(Configuration(plan.default))
        if self._proposer.has_deferred(plain.plan):
            evaluator.stop("the analysis expects it to fail", plain.plan.__eq__)
        elif plain.missing_guards:
            evaluator.stop_after(_GRACE * (time.monotonic() - self._start), "it lacks a guard", plain.plan.__eq__)

    def _keep(self, trial: Trial) -> None:
        before = self._trials.get(trial.plan)
        if not trial.failure or before is None or before.failure or before.is_recalled:
            self._trials[trial.plan] = trial

    def _explore(self) -> None:
        assert self._proposer is not None
        self._take_in_earlier_trials()
        while True:
            side_by_side = min(len(self._evaluator.submitted), self._evaluator.width) > 1
            self._collect()
            if side_by_side and not self._clock.expired and not self._study.is_finished:
                self._rebuild_if_disturbed(self._proposer)
            if self._clock.expired:
                self._notes.append("the search stopped at its time limit; raise --time-limit to try more")
                return
            self._submit(self._proposer.next_batch(self._evaluator.width))
            if not self._evaluator.submitted and self._winner is None:  # what stopped them did not qualify after all
                for trial in filter(lambda trial: trial.stopped, self._trials.values()):
                    self._evaluator.submit(trial.candidate, self._reference)
            if not self._evaluator.submitted:
                return

    def _rebuild_if_disturbed(self, proposer: Proposer) -> None:
        """A weakly typed builder picks fp32 or half by timing both, and other builds on the GPU can mislead it."""
        passing = [trial for trial in self._trials.values() if trial.plan.is_half and trial.qualifies(self._names)]
        if (
            self._rebuilt
            or not self._evaluator.environment.habits.is_weakly_typed
            or not passing
            or not all(fell_back(trial, proposer.results, self._goal) for trial in passing)
        ):
            return
        self._rebuilt = True
        suspect = min(passing, key=lambda trial: len(trial.plan.pinned))
        self._progress(f"{suspect.candidate.label} behaves like fp32, so it is built again alone")
        self._evaluator.model.files.timing_caches.clear()
        self._evaluator.submit(suspect.candidate, self._reference)
        self._collect()
        again = self._trials[suspect.plan]
        if again.ratio(self._names) > 1 or self._goal.cost(again) >= self._goal.cost(suspect):
            self._trials[suspect.plan] = suspect

    def _require_a_build(self) -> None:
        trials = list(self._trials.values())
        if self._clock.expired or not trials or not all(trial.failure for trial in trials):
            return
        if all(trial.model_at_fault for trial in trials):
            raise InputError(trials[0].failure)
        raise MachineError(
            f"No candidate could be built and run. {trials[0].candidate.label}: {trials[0].failure}. Try fewer"
            " --workers, a longer build_time_limit, another version of the back end, or another --backend."
        )

    def _rejected_winner(self) -> Trial | None:
        """The case that rejects it joins the search, with all those that share a count of agreement with it."""
        winner = self._winner
        if winner is None or winner.ratio() <= 1:
            return None
        rejecting = self._reference.case(winner.worst_case()[0])
        is_pooled = any(check.is_share or (check.items and check.error) for check in winner.checks[rejecting.name])
        self._progress(f"{rejecting.name} rejects {winner.candidate.label}, and joins the search")
        for case in self._reference.cases:
            if case == rejecting or (is_pooled and case.pool == rejecting.pool):
                self._seen.append(case)
                self._names.append(case.name)
        return winner

    def _rerun_recalled(self) -> bool:
        """Neither a policy nor a missed target rests on a stored result. False if none was needed.

        The engine is run again, or else is built again. Emulation only differs where a script judges it.
        """
        winner, passing = self._winner, [trial for trial in self._trials.values() if trial.qualifies()]
        trial = winner or min(passing, key=self._goal.cost, default=None)
        may_differ = self._evaluator.backend.uses_gpu or self._job.accuracy.with_functions
        if trial is None or not trial.is_recalled or not may_differ:
            return False
        for engine in dict.fromkeys([self._study.engine_of(trial.candidate), None]):
            self._evaluator.submit(trial.candidate, self._reference, engine=engine)
            self._collect()
            if not (again := self._trials[trial.plan]).failure:
                break
        if winner and (again.ratio() > 1 or not self._goal.meets_target(again)) and not self._clock.expired:
            self._search_anew()
        return True

    @property
    def _lacks_earlier_trials(self) -> bool:
        """Of a finished search, as when the analysis came out a little differently this time."""
        known = {plan.fingerprint() for plan in self._trials}
        return self._study.is_finished and any(plan not in known for _, plan in self._study.earlier)

    def _search_anew(self) -> None:
        self._study.is_finished = False
        self._submit(self._start_proposing().seeds(screen=False))
        self._explore()

    def _take_in_new_cases(self, rejected: Trial) -> None:
        """After a near miss that calls for no new pins, the rankings and what was learned along them still hold."""
        assert self._available is not None
        before, self._findings = self._findings, self._findings.steered_by(self._seen)
        if rejected.ratio() > REBUILD_NOISE or any(
            self._findings.guards(half).plan != before.guards(half).plan for half in self._available.halves
        ):
            self._submit(self._start_proposing().seeds(screen=False))

    def _outcome(self, *, interrupted: bool = False) -> Outcome:
        winner, unseen = self._winner, [case for case in self._reference.cases if case not in self._seen]
        risks = []
        if (
            winner
            and winner.plan.is_half
            and not self._findings.regions.within(self._findings.model.nodes.keys() - winner.plan.pinned)
        ):
            risks.append("every node that computes is pinned, so this is no faster than fp32 or TF32")
        if winner and winner.engine and winner.ratio() * REBUILD_NOISE > 1:
            risks.append(
                f"its worst error is {winner.ratio():.0%} of the limit, so other inputs or a rebuild may exceed it;"
                " add samples, and ship the engine that was measured"
            )
        if not any(case.role == "held back" for case in unseen):
            risks.append("no sample stayed out of the search to confirm the winner; add more samples")
        if any(trial.gpu_was_busy for trial in self._trials.values()):
            risks.append("another process was using the GPU, so the latencies may be too high")
        if winner and self._constraints.keeps_edits and not winner.candidate.is_edited:
            self._notes.append("the edited rules fail the gate or the target, so only their fp32 pins were kept")
        if self._available and self._available.mixes_int8 and not any(plan.in_int8 for plan in self._trials):
            self._notes.append("INT8 was not built: no set of layers seemed likely both to pass and to be faster")
        is_complete = not self._clock.expired and all(one.stopped or not one.failure for one in self._trials.values())
        if is_complete:
            self._study.finish(self._trials.values())
        self._notes += self._study.notes
        cliffs = self._proposer.cliffs if self._proposer else {}
        notes = [*self._notes, *(f"{self._trials[plan].candidate.label}: {why}" for plan, why in cliffs.items())]
        self._evaluator.on_result = lambda _: None  # what is built to explain a failure is no trial
        trials, findings = (
            list(self._trials.values()),
            self._findings if self._available and self._available.halves else None,
        )
        notes, kept = list(dict.fromkeys(notes)), (self._study.location, self._study.location and self._study.name)
        return Outcome(self._goal, trials, winner, unseen, notes, risks, interrupted, findings, is_complete, *kept)
