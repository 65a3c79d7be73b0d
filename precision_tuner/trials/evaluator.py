"""Build and score candidates side by side in workers, then time each one alone."""

import math
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from precision_tuner.accuracy.cases import Case, Reference
from precision_tuner.backends.pool import Pool
from precision_tuner.backends.protocol import Backend, Environment
from precision_tuner.backends.worker import Worker
from precision_tuner.formats.plan import Plan
from precision_tuner.formats.precisions import Precision
from precision_tuner.graph.model import Model
from precision_tuner.system import gpu_lock
from precision_tuner.system.child_process import ChildError
from precision_tuner.system.errors import DiskFullError, InputError, TunerError, is_out_of_memory
from precision_tuner.system.files import Workspace
from precision_tuner.trials.clock import Clock
from precision_tuner.trials.scoring import score
from precision_tuner.trials.stopwatch import Stopwatch
from precision_tuner.trials.trial import Candidate, Trial

Progress = Callable[[str], None]
Result = TypeVar("Result")


@dataclass
class _Build:
    candidate: Candidate
    files: Workspace
    engine: Path | None = None  # to load instead of building one
    trial: Trial | None = None  # once it has ended or was stopped
    worker: Worker | None = None  # while it runs
    future: Future[None] = field(default_factory=Future)
    is_reported: bool = False
    needs_the_gpu_alone: bool = False


class Evaluator:
    """Owns the workers of one back end. The first starts at once, and loads while the caller prepares the reference."""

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
        self.pool.start(1)

    def close(self) -> None:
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
        return [build.candidate.plan for build in self._builds]

    @property
    def unfinished(self) -> int:
        return sum(not build.future.done() for build in self._builds)

    @cached_property
    def environment(self) -> Environment:
        return self.pool.environment()

    def nodes_without_kernel(self, precision: Precision) -> frozenset[str]:
        try:
            return self._ask(type(self.backend).nodes_without_kernel, precision)
        except (ChildError, InputError):
            return frozenset()  # the build meets the same fault, and reports it

    def require_parsable(self) -> None:
        with suppress(ChildError):  # as above
            self._ask(type(self.backend).require_parsable)

    def _ask(self, question: Callable[..., Result], *arguments: Any) -> Result:
        """About the model, before anything is submitted."""
        model = Model(self.model.proto, self.model.files.subset())
        with self.pool.changed:
            worker = self.pool.take()
        try:
            worker.environment()
            with gpu_lock.between_timings() if self.backend.uses_gpu else nullcontext():
                return worker.call(self.clock.build_seconds, question, model, *arguments)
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
        build = _Build(candidate, self.model.files.subset(), engine)
        build.future = self._threads.submit(self._evaluate, build, part or self.model, reference, time_at_once)
        self._builds.append(build)

    def adopt(self, trial: Trial) -> None:
        """Collect a trial that is scored already with the others."""
        self._builds.append(_Build(trial.candidate, self.model.files.subset(), trial=trial))
        self._builds[-1].future.set_result(None)

    def stop(self, reason: str, applies: Callable[[Plan], bool] = lambda _: True) -> None:
        """Give up builds that have not finished."""
        with self.pool.changed:
            stopped = [build for build in self._builds if build.trial is None and applies(build.candidate.plan)]
            for build in stopped:
                build.trial = Trial(build.candidate, "stopped", f"stopped: {reason}")
            for waits in (False, True):
                for worker in filter(None, (build.worker for build in stopped)):
                    worker.kill(wait=waits)
            self.pool.changed.notify_all()

    def collect(self, timed_case: Case | None, on_scored: Callable[[Trial], None] = lambda _: None) -> list[Trial]:
        """Wait for what was submitted, and time it on `timed_case`. `on_scored` may submit or stop more.

        After an interruption, a second call goes on from there.
        """
        while running := {build.future: build for build in self._builds if not build.is_reported}:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                future.result()
                running[future].is_reported, trial = True, running[future].trial
                assert trial is not None
                on_scored(trial)
        if self.backend.uses_gpu and timed_case:
            scored = [(build, build.trial) for build in self._builds if build.trial and build.trial.state == "scored"]
            untimed = [(build, trial) for build, trial in scored if not trial.latency]
            timed = self._stopwatch.time([trial for _, trial in untimed], timed_case)
            for (build, _), trial in zip(untimed, timed, strict=True):
                build.trial = trial
                self.on_result(trial)
        for build in self._builds:
            build.files.clear(keep=build.trial.engine if build.trial else None)
        trials, self._builds = [build.trial for build in self._builds if build.trial], []
        return trials

    def _evaluate(self, build: _Build, model: Model, reference: Reference, time_at_once: bool) -> None:
        while worker := self._worker_for(build):
            width, trial = self.width, None
            try:
                trial = self._attempt(build, worker, Model(model.proto, build.files), reference, time_at_once)
            except DiskFullError:
                raise  # it says nothing of the candidate, and a slower one must not win by it
            except (ChildError, TunerError) as error:
                if build.trial is None and is_out_of_memory(error) and self._make_room(build, width):
                    continue
                trial = Trial(build.candidate, "refused" if isinstance(error, InputError) else "failed", str(error))
            finally:
                with self.pool.changed:
                    build.worker, build.trial = None, build.trial or trial
                    self.pool.give_back(worker)
                if not self.backend.uses_gpu:
                    build.files.clear()  # nothing is left to time
            assert build.trial is not None
            self.on_result(build.trial)
            self.progress(f"{build.candidate.label}: {build.trial.verdict}")
            return

    def _worker_for(self, build: _Build) -> Worker | None:
        with self.pool.changed:
            self.pool.changed.wait_for(lambda: self.pool.has_room or build.trial)
            build.worker = None if self._is_given_up(build) else self.pool.take()
            return build.worker

    def _is_given_up(self, build: _Build) -> bool:
        """An engine that only needs loading is still scored after the time limit."""
        if not build.trial and not build.engine and self.clock.expired:
            build.trial = Trial(build.candidate, "stopped", "not tried: the time limit came first")
        return build.trial is not None

    def _attempt(self, build: _Build, worker: Worker, model: Model, reference: Reference, timed: bool) -> Trial | None:
        worker.environment()
        with self._turn(build):
            if self._is_given_up(build):
                return None
            doing = "loading" if build.engine else "building" if self.backend.uses_gpu else "emulating"
            self.progress(f"{build.candidate.label}: {doing}")
            seconds = min(self.clock.build_seconds, math.inf if build.engine else self.clock.left)
            trial = worker.call(seconds, score, model, build.candidate, build.engine, reference, self.runs, timed)
        return replace(trial, candidate=build.candidate)  # and not the worker's copy of it

    def _turn(self, build: _Build) -> AbstractContextManager[object]:
        if not self.backend.uses_gpu:
            return nullcontext()
        return (gpu_lock.alone if build.needs_the_gpu_alone else gpu_lock.building)(
            lambda: self.progress(f"{build.candidate.label}: waiting for its turn on the GPU"),
            lambda: self._is_given_up(build),
        )

    def _make_room(self, build: _Build, width: int) -> bool:
        """Halve the builds that run at once, and at last keep other processes' out. False if all that is done."""
        if width == 1 and (build.needs_the_gpu_alone or not self.backend.uses_gpu):
            return False
        build.needs_the_gpu_alone = width == 1
        self.pool.narrow(max(1, width // 2))
        build.files.clear()
        how = "alone on the GPU" if width == 1 else f"with {self.width} build(s) at once"
        self.progress(f"{build.candidate.label}: out of memory, so it is tried again {how}")
        return True
