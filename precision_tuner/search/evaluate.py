"""Build and score candidates side by side in workers, then time each one alone."""

import math
import queue
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from precision_tuner.accuracy.checks import Check
from precision_tuner.accuracy.gate import Gate
from precision_tuner.accuracy.reference import Case, Reference
from precision_tuner.backends.machine import wait_for_quiet_gpu
from precision_tuner.backends.protocol import Backend, Environment, Latency
from precision_tuner.backends.worker import Worker, WorkerError
from precision_tuner.errors import InputError, MachineError, TunerError
from precision_tuner.files import Workspace
from precision_tuner.graph.model import Model
from precision_tuner.plan import Plan, Precision
from precision_tuner.samples.shapes import Profile
from precision_tuner.search.trial import Candidate, Trial

Progress = Callable[[str], None]


@dataclass(frozen=True)
class Clock:
    build_seconds: float
    deadline: float = math.inf  # on time.monotonic

    @property
    def expired(self) -> bool:
        return time.monotonic() >= self.deadline

    def allowance(self) -> float:
        return max(0, min(self.build_seconds, self.deadline - time.monotonic()))


class Evaluator:
    """Owns the workers of one back end. They start at once, and load while the caller prepares the reference."""

    def __init__(self, backend: Backend, model: Model, profile: Profile, clock: Clock, workers: int) -> None:
        self.backend = backend
        self.model = model
        self.profile = profile
        self.clock = clock
        self._workers = [Worker(backend) for _ in range(workers)]
        self._threads = ThreadPoolExecutor(workers)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.close()
        self._threads.shutdown()

    @property
    def width(self) -> int:
        return len(self._workers)

    @cached_property
    def environment(self) -> Environment:
        return self._workers[0].environment()

    def nodes_without_kernel(self, precision: Precision) -> frozenset[str]:
        model = Model(self.model.proto, self.model.files.subset())
        try:
            return self._workers[0].call(self.clock.build_seconds, _nodes_without_kernel, model, precision)
        except (WorkerError, InputError):
            return frozenset()  # the build meets the same fault, and reports it
        finally:
            model.files.clear()

    def evaluate(self, candidates: Sequence[Candidate], reference: Reference, progress: Progress) -> list[Trial]:
        idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for worker in self._workers:
            idle.put(worker)

        def attempt(candidate: Candidate, files: Workspace) -> Trial:
            worker = idle.get()
            try:
                return self._score(worker, Model(self.model.proto, files), candidate, reference, progress)
            finally:
                idle.put(worker)
                if not self.backend.uses_gpu:
                    files.clear()  # nothing is left to time

        workspaces = [self.model.files.subset() for _ in candidates]
        trials = list(self._threads.map(attempt, candidates, workspaces))
        if self.backend.uses_gpu:
            self._time([trial for trial in trials if not trial.failure], reference.timed_case, progress)
        for trial, files in zip(trials, workspaces, strict=True):
            files.clear(keep=trial.engine)
        return trials

    def _score(
        self, worker: Worker, model: Model, candidate: Candidate, reference: Reference, progress: Progress
    ) -> Trial:
        trial = Trial(candidate)
        if self.clock.expired:
            trial.failure = "not tried: the time limit came first"
            return trial
        progress(f"{candidate.label}: {'building' if self.backend.uses_gpu else 'emulating'}")
        try:
            worker.environment()
            arguments = (model, candidate.plan, self.profile, reference.gate, reference.cases)
            trial.built, trial.checks = worker.call(self.clock.allowance(), _build_and_score, *arguments)
        except (WorkerError, TunerError) as error:
            trial.failure, trial.model_at_fault = str(error), isinstance(error, InputError)
        progress(f"{candidate.label}: {trial.failure or ('passes' if trial.ratio() <= 1 else trial.worst_case()[1])}")
        return trial

    def _time(self, trials: list[Trial], case: Case, progress: Progress) -> None:
        if not trials:
            return
        for worker in self._workers:
            if worker.is_alive:
                with suppress(MachineError):
                    worker.environment()  # one that is still loading its builder uses the GPU too
        for trial in trials:
            worker = max(self._workers, key=lambda worker: worker.is_alive)
            try:
                worker.environment()
                trial.gpu_was_busy = not wait_for_quiet_gpu()
                trial.latency = worker.call(self.clock.build_seconds, _time, trial.built, trial.plan, case)
            except (WorkerError, MachineError) as error:
                trial.failure = f"while being timed: {error}"
            progress(
                f"{trial.candidate.label}: {f'{trial.latency.median_ms:.3f} ms' if trial.latency else trial.failure}"
            )


def _nodes_without_kernel(backend: Backend, model: Model, precision: Precision) -> frozenset[str]:
    return backend.nodes_without_kernel(model, precision)


def _build_and_score(
    backend: Backend, model: Model, plan: Plan, profile: Profile, gate: Gate, cases: list[Case]
) -> tuple[Path, dict[str, list[Check]]]:
    built = backend.build(model, plan, profile)
    runner = backend.load(built, plan)
    return built, {case.name: case.check(gate, runner.run) for case in cases}


def _time(backend: Backend, built: Path, plan: Plan, case: Case) -> Latency | None:
    return backend.load(built, plan).time(case.inputs)
