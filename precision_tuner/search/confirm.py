"""Make sure of a result before it is believed."""

from precision_tuner.search.cliffs import fell_back
from precision_tuner.search.configuration import Results
from precision_tuner.search.scheduler import TrialScheduler
from precision_tuner.trials.trial import Trial


def rejected_winner(scheduler: TrialScheduler) -> Trial | None:
    """The case that rejects it joins the search, with all those that share a count of agreement with it."""
    if (winner := scheduler.winner) is None or winner.passes():
        return None
    rejecting = scheduler.reference.case(winner.worst_case()[0])
    checks = winner.checks[rejecting.name]
    is_pooled = any(one.is_share or one.score is not None or (one.items and one.error) for one in checks)
    scheduler.evaluator.progress(f"{rejecting.name} rejects {winner.candidate.label}, and joins the search")
    joining = [one for one in scheduler.reference.cases if is_pooled and one.pool == rejecting.pool] or [rejecting]
    scheduler.steering += [case.name for case in joining]
    return winner


def rerun_recalled(scheduler: TrialScheduler) -> Trial | None:
    """Neither a policy nor a missed target rests on a stored result. None if no such trial had to run again.

    The engine is run again, or else is built again. Emulation only differs where a script judges it.
    """
    passing = [trial for trial in scheduler.trials.values() if trial.qualifies()]
    trial = scheduler.winner or min(passing, key=scheduler.goal.cost, default=None)
    may_differ = scheduler.evaluator.backend.uses_gpu or scheduler.job.accuracy.with_functions
    if trial is None or trial.origin != "recalled" or not may_differ:
        return None
    again = scheduler.run_again(trial.candidate, engine := scheduler.study.engine_of(trial.candidate))
    return scheduler.run_again(trial.candidate) if engine and again.failure else again


def rebuild_if_disturbed(scheduler: TrialScheduler, results: Results) -> bool:
    """A weakly typed builder picks fp32 or half by timing both, and other builds on the GPU can mislead it."""
    evaluator, goal, cases = scheduler.evaluator, scheduler.goal, scheduler.steering
    passing = [trial for trial in scheduler.trials.values() if trial.plan.is_half and trial.qualifies(cases)]
    have_fallen_back = passing and all(fell_back(trial, results, goal) for trial in passing)
    if not (have_fallen_back and evaluator.environment.habits.is_weakly_typed):
        return False
    suspect = min(passing, key=lambda trial: len(trial.plan.pinned))
    evaluator.progress(f"{suspect.candidate.label} behaves like fp32, so it is built again alone")
    evaluator.model.files.timing_caches.clear()
    again = scheduler.run_again(suspect.candidate)
    if not again.passes(cases) or goal.cost(again) >= goal.cost(suspect):
        scheduler.trials[suspect.plan] = suspect
    return True
