"""Build and score candidates side by side in workers, then time each one alone."""

from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from threading import Timer

from precision_tuner.accuracy.cases import Case, Reference
from precision_tuner.accuracy.checks import Check
from precision_tuner.backends.pool import Pool
from precision_tuner.backends.protocol import Backend, EngineLayers, Environment, Latency
from precision_tuner.backends.worker import Worker
from precision_tuner.formats.plan import Plan
from precision_tuner.formats.precisions import Precision
from precision_tuner.graph.model import Model
from precision_tuner.system import gpu_lock
from precision_tuner.system.child_process import ChildError
from precision_tuner.system.errors import DiskFullError, InputError, TunerError, is_out_of_memory
from precision_tuner.system.files import Workspace
from precision_tuner.trials.clock import Clock
from precision_tuner.trials.stopwatch import Stopwatch
from precision_tuner.trials.trial import Candidate, Trial

Progress = Callable[[str], None]

_FIRST_WORKERS = 4  # enough for most models, and more slow each other's loading

_Scored = tuple[Path, dict[str, list[Check]], EngineLayers | None, Latency | None]


@dataclass
class _Build:
    trial: Trial
    files: Workspace
    worker: Worker | None = None  # while it runs
    future: Future[None] = field(default_factory=Future)
    is_reported: bool = False
    needs_the_gpu_alone: bool = False


class Evaluator:
    """Owns the workers of one back end. The first start at once, and load while the caller prepares the reference."""

    def __init__(
        self, backend: Backend, model: Model, clock: Clock, workers: int, progress: Progress, *, builds: bool = True
    ) -> None:
        """One that `builds` nothing starts sooner."""
        self.backend = backend
        self.model = model
        self.runs = 2 if backend.uses_gpu else 1  # of each case
        self.clock = clock
        self.progress = progress
        self.on_result: Callable[[Trial], None] = lambda _: None  # once it is scored and once it is timed, at once
        self.pool = Pool(backend, workers, builds=builds)
        self._stopwatch = Stopwatch(self.pool, clock, progress)
        self._threads = ThreadPoolExecutor(workers)
        self._builds: list[_Build] = []
        self._timers: list[Timer] = []
        self.pool.start(_FIRST_WORKERS)

    def close(self) -> None:
        self._cancel_timers()
        self._threads.shutdown(wait=False, cancel_futures=True)
        self.stop("the run ended")
        self.pool.kill()
        self._threads.shutdown()
        self.pool.close()

    @property
    def width(self) -> int:
        return self.pool.width

    @property
    def submitted(self) -> list[Plan]:
        """Those that are not yet collected."""
        return [build.trial.plan for build in self._builds]

    @property
    def unfinished(self) -> int:
        return sum(not build.future.done() for build in self._builds)

    @cached_property
    def environment(self) -> Environment:
        return self.pool.environment()

    def nodes_without_kernel(self, precision: Precision) -> frozenset[str]:
        """Ask before anything is submitted."""
        model = Model(self.model.proto, self.model.files.subset())
        with self.pool.changed:
            worker = self.pool.take()
        try:
            worker.environment()
            with gpu_lock.between_timings() if self.backend.uses_gpu else nullcontext():
                return worker.call(self.clock.build_seconds, _nodes_without_kernel, model, precision)
        except (ChildError, InputError):
            return frozenset()  # the build meets the same fault, and reports it
        finally:
            self.pool.give_back(worker)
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
        build = _Build(Trial(candidate, built=engine, was_loaded=bool(engine)), self.model.files.subset())
        build.future = self._threads.submit(self._evaluate, build, part or self.model, reference, time_at_once)
        self._builds.append(build)

    def adopt(self, trial: Trial) -> None:
        """Collect a trial that is scored already with the others."""
        self._builds.append(_Build(trial, self.model.files.subset()))
        self._builds[-1].future.set_result(None)

    def stop(self, reason: str, applies: Callable[[Plan], bool] = lambda _: True) -> None:
        """Give up builds that have not finished."""
        with self.pool.changed:
            for build in self._builds:
                if not (build.trial.checks or build.trial.failure) and applies(build.trial.plan):
                    build.trial.failure, build.trial.stopped = f"stopped: {reason}", True
                    if build.worker is not None:
                        build.worker.kill(wait=False)
            for build in self._builds:
                if build.trial.stopped and build.worker is not None:
                    build.worker.kill()
            self.pool.changed.notify_all()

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
            untimed = [trial for trial in trials if not trial.failure and not trial.latency]
            self._stopwatch.time(untimed, timed_case)
            for trial in untimed:
                self.on_result(trial)
        for build in self._builds:
            build.files.clear(keep=build.trial.engine)
        self._builds = []
        return trials

    def _evaluate(self, build: _Build, model: Model, reference: Reference, time_at_once: bool) -> None:
        trial = build.trial
        while worker := self._worker_for(build):
            width = self.width
            try:
                result = self._attempt(build, worker, Model(model.proto, build.files), reference, time_at_once)
            except DiskFullError:
                raise  # it says nothing of the candidate, and a slower one must not win by it
            except (ChildError, TunerError) as error:
                if not trial.failure and is_out_of_memory(error) and self._make_room(build, width):
                    continue
                trial.failure, trial.model_at_fault = trial.failure or str(error), isinstance(error, InputError)
            else:
                if result is not None:
                    trial.built, trial.checks, trial.layers, trial.latency_under_load = result
            finally:
                with self.pool.changed:
                    build.worker = None
                    self.pool.give_back(worker)
                if not self.backend.uses_gpu:
                    build.files.clear()  # nothing is left to time
            self.on_result(trial)
            self.progress(f"{trial.candidate.label}: {trial.verdict}")
            return

    def _worker_for(self, build: _Build) -> Worker | None:
        with self.pool.changed:
            self.pool.changed.wait_for(lambda: self.pool.has_room or build.trial.failure)
            build.worker = None if self._is_given_up(build.trial) else self.pool.take()
            return build.worker

    def _is_given_up(self, trial: Trial) -> bool:
        """An engine that only needs loading is still scored after the time limit."""
        if not trial.failure and not trial.built and self.clock.expired:
            trial.failure, trial.stopped = "not tried: the time limit came first", True
        return bool(trial.failure)

    def _attempt(
        self, build: _Build, worker: Worker, model: Model, reference: Reference, time_at_once: bool
    ) -> _Scored | None:
        trial = build.trial
        worker.environment()
        with self._turn(build):
            if self._is_given_up(trial):
                return None
            doing = "loading" if trial.built else "building" if self.backend.uses_gpu else "emulating"
            self.progress(f"{trial.candidate.label}: {doing}")
            seconds = self.clock.build_seconds if trial.built else self.clock.allowance()
            return worker.call(seconds, _build_and_score, model, trial, reference, self.runs, time_at_once)

    def _turn(self, build: _Build) -> AbstractContextManager[object]:
        if not self.backend.uses_gpu:
            return nullcontext()
        return (gpu_lock.alone if build.needs_the_gpu_alone else gpu_lock.building)(
            lambda: self.progress(f"{build.trial.candidate.label}: waiting for its turn on the GPU"),
            lambda: self._is_given_up(build.trial),
        )

    def _make_room(self, build: _Build, width: int) -> bool:
        """Halve the builds that run at once, and at last keep other processes' out. False if all that is done."""
        if width == 1 and (build.needs_the_gpu_alone or not self.backend.uses_gpu):
            return False
        build.needs_the_gpu_alone = width == 1
        self.pool.narrow(max(1, width // 2))
        build.files.clear()
        how = "alone on the GPU" if width == 1 else f"with {self.width} build(s) at once"
        self.progress(f"{build.trial.candidate.label}: out of memory, so it is tried again {how}")
        return True


def _nodes_without_kernel(backend: Backend, model: Model, precision: Precision) -> frozenset[str]:
    return backend.nodes_without_kernel(model, precision)


def _build_and_score(
    backend: Backend, model: Model, trial: Trial, reference: Reference, runs: int, time_at_once: bool
) -> _Scored:
    built = trial.built or backend.build(model, trial.plan, reference.profile)
    runner = backend.load(built, trial.plan)
    checks = reference.score(runner.run, runs)
    # With no time to fill it takes a few launches only, too few to disturb the other builds.
    latency = runner.time(reference.timed_case.inputs, seconds=0) if time_at_once else None
    return built, checks, runner.layers(), latency
