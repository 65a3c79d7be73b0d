"""Time engines one by one, with the GPU to themselves."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from precision_tuner.accuracy.cases import Case
from precision_tuner.backends import machine
from precision_tuner.backends.pool import Pool
from precision_tuner.backends.protocol import Backend, Latency
from precision_tuner.backends.worker import Worker
from precision_tuner.formats.plan import Plan
from precision_tuner.system import gpu_lock
from precision_tuner.system.child_process import ChildError
from precision_tuner.system.errors import MachineError
from precision_tuner.trials.clock import Clock
from precision_tuner.trials.trial import Trial

_SECONDS = 0.5
_BRIEF_SECONDS = 0.1  # for an engine that fails the gate
_LAG_SECONDS = 3  # within which the GPU's load reading forgets our own work
_PATIENCE_SECONDS = 30


class Stopwatch:
    def __init__(self, pool: Pool, clock: Clock, progress: Callable[[str], None]) -> None:
        self._pool, self._clock, self._progress = pool, clock, progress
        self._is_load_lasting = False
        self._had_it_alone = True  # a holder that outlasted our patience is not waited for again

    def time(self, trials: list[Trial], case: Case) -> list[Trial]:
        """Each with a latency or a failure. A failure ends its worker, so the rest take another turn."""
        timed: list[Trial] = []
        while left := trials[len(timed) :]:
            try:
                worker = self._pool.ready_worker()
            except MachineError as error:
                timed.append(_failed(left[0], error))
                continue
            with gpu_lock.alone(
                lambda: self._progress("waiting for the GPU, where another tune is building"),
                gives_up=lambda: not self._had_it_alone,
            ) as self._had_it_alone:
                timed += self._time_undisturbed(worker, left, case)
        for trial in timed:
            outcome = f"{trial.latency.median_ms:.3f} ms" if trial.latency else trial.failure
            self._progress(f"{trial.candidate.label}: {outcome}")
        return timed

    def _time_undisturbed(self, worker: Worker, trials: list[Trial], case: Case) -> list[Trial]:
        """If a foreign load appears meanwhile, all are timed once more."""
        for is_last_try in (False, True):
            was_quiet, timed = self._wait_out_foreign_load(), list(self._time_each(worker, trials, case))
            stayed_quiet = was_quiet and machine.wait_for_quiet_gpu(_LAG_SECONDS)
            if is_last_try or stayed_quiet == was_quiet or timed[-1].failure:
                break
        return [replace(trial, gpu_was_busy=not (stayed_quiet and self._had_it_alone)) for trial in timed]

    def _wait_out_foreign_load(self) -> bool:
        """A load that outlasted our patience is not waited for again."""
        is_quiet = machine.wait_for_quiet_gpu(_LAG_SECONDS)
        if not is_quiet and not self._is_load_lasting:
            self._progress("another program is using the GPU; waiting for it")
            is_quiet = machine.wait_for_quiet_gpu(min(_PATIENCE_SECONDS, self._clock.left))
        self._is_load_lasting = not is_quiet
        return is_quiet

    def _time_each(self, worker: Worker, trials: list[Trial], case: Case) -> Iterator[Trial]:
        """Up to the first that fails."""
        for trial in trials:
            seconds = _SECONDS if trial.passes() else _BRIEF_SECONDS
            try:
                latency = worker.call(self._clock.build_seconds, _time, trial.built, trial.plan, case, seconds)
            except (ChildError, MachineError) as error:
                yield _failed(trial, error)
                return
            yield replace(trial, latency=latency)


def _failed(trial: Trial, error: Exception) -> Trial:
    return replace(trial, state="failed", failure=f"while being timed: {error}")


def _time(backend: Backend, built: Path, plan: Plan, case: Case, seconds: float) -> Latency:
    latency = backend.load(built, plan).time(case.inputs, seconds)
    assert latency is not None
    return latency
