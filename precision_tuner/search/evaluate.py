"""Build and score candidates side by side in workers, then time each one alone."""

import math
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from threading import Lock, Timer

from precision_tuner.accuracy.cases import Case, Reference
from precision_tuner.accuracy.checks import Check
from precision_tuner.backends.machine import wait_for_quiet_gpu
from precision_tuner.backends.protocol import Backend, EngineLayers, Environment, Latency
from precision_tuner.backends.worker import Worker, WorkerError
from precision_tuner.errors import InputError, MachineError, TunerError
from precision_tuner.files import Workspace
from precision_tuner.graph.model import Model
from precision_tuner.job import Job
from precision_tuner.plan import Plan, Precision
from precision_tuner.search.trial import Candidate, Trial

Progress = Callable[[str], None]

_FIRST_WORKERS = 4  # enough for most models, and more slow each other's loading
_TIMING_SECONDS = 0.5
_BRIEF_TIMING_SECONDS = 0.1  # for an engine that fails the gate


@dataclass
class Clock:
    build_seconds: float
    deadline: float = math.inf  # on time.monotonic

    @classmethod
    def of(cls, job: Job) -> "Clock":
        return cls(job.build_time_limit, time.monotonic() + (job.time_limit or math.inf))

    @property
    def expired(self) -> bool:
        return time.monotonic() >= self.deadline

    def allowance(self) -> float:
        return max(0, min(self.build_seconds, self.deadline - time.monotonic()))


@dataclass
class _Build:
    trial: Trial
    files: Workspace
    worker: Worker | None = None  # while it runs
    future: Future[None] = field(default_factory=Future)
    is_reported: bool = False


class Evaluator:
    """Owns the workers of one back end. The first start at once, and load while the caller prepares the reference."""

    def __init__(self, backend: Backend, model: Model, clock: Clock, workers: int, progress: Progress) -> None:
        self.backend = backend
        self.model = model
        self.runs = 2 if backend.uses_gpu else 1  # of each case
        self.clock = clock
        self.progress = progress
        self.width = workers
        self._workers: list[Worker] = []
        self._idle: list[Worker] = []
        self._threads = ThreadPoolExecutor(workers)
        self._builds: list[_Build] = []
        self._lock = Lock()
        self._timers: list[Timer] = []
        self.start_workers(_FIRST_WORKERS)

    def start_workers(self, count: int) -> None:
        with self._lock:
            self._add_workers(count)

    def _add_workers(self, count: int) -> None:
        while len(self._workers) < min(count, self.width):
            self._workers.append(Worker(self.backend))
            self._idle.append(self._workers[-1])

    def close(self) -> None:
        self._cancel_timers()
        self._threads.shutdown(wait=False, cancel_futures=True)
        self.stop("the run ended")
        for worker in self._workers:
            worker.kill(wait=False)  # each takes a moment to free the GPU
        self._threads.shutdown()
        for worker in self._workers:
            worker.close()

    @property
    def submitted(self) -> list[Plan]:
        """Those that are not yet collected."""
        return [build.trial.plan for build in self._builds]

    @property
    def unfinished(self) -> int:
        return sum(not build.future.done() for build in self._builds)

    @cached_property
    def environment(self) -> Environment:
        return self._workers[0].environment()

    def nodes_without_kernel(self, precision: Precision) -> frozenset[str]:
        """Ask before anything is submitted."""
        model = Model(self.model.proto, self.model.files.subset())
        try:
            self._workers[0].revive()
            return self._workers[0].call(self.clock.build_seconds, _nodes_without_kernel, model, precision)
        except (WorkerError, InputError):
            return frozenset()  # the build meets the same fault, and reports it
        finally:
            model.files.clear()

    def submit(
        self,
        candidate: Candidate,
        reference: Reference,
        *,
        time_at_once: bool = False,
        engine: Path | None = None,
        part: Model | None = None,
    ) -> None:
        """Start as soon as a worker is free. An `engine` is loaded instead of built, and a `part` replaces the model.

        `time_at_once` also takes an upper bound on its latency, under load.
        """
        build = _Build(Trial(candidate, built=engine), self.model.files.subset())
        build.future = self._threads.submit(self._build, build, part or self.model, reference, time_at_once)
        self._builds.append(build)

    def stop(self, reason: str, applies: Callable[[Plan], bool] = lambda _: True) -> None:
        """Give up builds that have not finished."""
        with self._lock:
            for build in self._builds:
                if not (build.trial.checks or build.trial.failure) and applies(build.trial.plan):
                    build.trial.failure, build.trial.stopped = f"stopped: {reason}", True
                    if build.worker is not None:
                        build.worker.kill(wait=False)
            for build in self._builds:
                if build.trial.stopped and build.worker is not None:
                    build.worker.kill()

    def stop_after(self, seconds: float, reason: str, applies: Callable[[Plan], bool]) -> None:
        """Unless they are collected by then."""
        self._timers.append(Timer(seconds, self.stop, (reason, applies)))
        self._timers[-1].start()

    def _cancel_timers(self) -> None:
        while self._timers:
            self._timers.pop().cancel()

    def collect(self, timed_case: Case | None, on_scored: Callable[[Trial], None] = lambda _: None) -> list[Trial]:
        """Wait for what was submitted, and time it on `timed_case`. `on_scored` may submit or stop more.

        After an interruption, a second call goes on from there.
        """
        while running := {build.future: build for build in self._builds if not build.is_reported}:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                future.result()
                running[future].is_reported = True
                on_scored(running[future].trial)
        self._cancel_timers()
        trials = [build.trial for build in self._builds]
        if self.backend.uses_gpu and timed_case:
            self._time([trial for trial in trials if not trial.failure and not trial.latency], timed_case)
        for build in self._builds:
            build.files.clear(keep=build.trial.engine)
        self._builds = []
        return trials

    def _build(self, build: _Build, model: Model, reference: Reference, time_at_once: bool) -> None:
        trial, label = build.trial, build.trial.candidate.label
        with self._lock:
            if not trial.failure and self.clock.expired:
                trial.failure, trial.stopped = "not tried: the time limit came first", True
            if trial.failure:
                return
            self._add_workers(len(self._workers) + (not self._idle))
            build.worker = worker = max(self._idle, key=lambda worker: worker.is_alive)
            self._idle.remove(worker)
            worker.revive()
        self.progress(f"{label}: {'loading' if trial.built else 'building' if self.backend.uses_gpu else 'emulating'}")
        try:
            worker.environment()
            arguments = (Model(model.proto, build.files), trial, reference, self.runs, time_at_once)
            result = worker.call(self.clock.allowance(), _build_and_score, *arguments)
        except (WorkerError, TunerError) as error:
            trial.failure, trial.model_at_fault = trial.failure or str(error), isinstance(error, InputError)
        else:
            trial.built, trial.checks, trial.layers, trial.latency_under_load = result
        finally:
            with self._lock:
                build.worker = None
                self._idle.append(worker)
            if not self.backend.uses_gpu:
                build.files.clear()  # nothing is left to time
        self.progress(f"{label}: {trial.verdict}")

    def _time(self, trials: list[Trial], case: Case) -> None:
        if not trials:
            return
        for worker in self._workers:
            if worker.is_alive:
                with suppress(MachineError):
                    worker.environment()  # one that is still loading its builder uses the GPU too
        gpu_is_busy = not wait_for_quiet_gpu()
        for trial in trials:
            worker = max(self._workers, key=lambda worker: worker.is_alive)
            seconds = _TIMING_SECONDS if trial.ratio() <= 1 else _BRIEF_TIMING_SECONDS
            try:
                worker.revive()
                trial.latency = worker.call(self.clock.build_seconds, _time, trial.built, trial.plan, case, seconds)
                trial.gpu_was_busy = gpu_is_busy
            except (WorkerError, MachineError) as error:
                trial.failure = f"while being timed: {error}"
            self.progress(
                f"{trial.candidate.label}: {f'{trial.latency.median_ms:.3f} ms' if trial.latency else trial.failure}"
            )


def _nodes_without_kernel(backend: Backend, model: Model, precision: Precision) -> frozenset[str]:
    return backend.nodes_without_kernel(model, precision)


def _build_and_score(
    backend: Backend, model: Model, trial: Trial, reference: Reference, runs: int, time_at_once: bool
) -> tuple[Path, dict[str, list[Check]], EngineLayers | None, Latency | None]:
    built = trial.built or backend.build(model, trial.plan, reference.profile)
    runner = backend.load(built, trial.plan)
    checks = reference.score(runner.run, runs)
    # With no time to fill it takes a few launches only, too few to disturb the other builds.
    latency = runner.time(reference.timed_case.inputs, seconds=0) if time_at_once else None
    return built, checks, runner.layers(), latency


def _time(backend: Backend, built: Path, plan: Plan, case: Case, seconds: float) -> Latency | None:
    return backend.load(built, plan).time(case.inputs, seconds)
