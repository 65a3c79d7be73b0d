"""Run jobs in a process of their own, so that a crash, a hang or a leak in one touches no other."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace

from precision_tuner.batches.result import Finished, JobResult
from precision_tuner.commands.inputs import scripts_of
from precision_tuner.commands.tune import RunOptions, TuneResult, run_job
from precision_tuner.formats.job import Job
from precision_tuner.reports.shortfall import closest_lines, remedy
from precision_tuner.system import cuda, gpu_lock
from precision_tuner.system.child_process import Child, ChildError, notify
from precision_tuner.system.errors import MachineError, TunerError, for_users
from precision_tuner.system.files import digest_of, remove_abandoned_work
from precision_tuner.system.software import software
from precision_tuner.trials.evaluator import Progress

_SILENCE_SECONDS = 2 * gpu_lock.PATIENCE_SECONDS
_SHORT_JOB_SECONDS = 30  # for which starting a process is worth saving


@dataclass(frozen=True)
class Request:
    name: str
    job: Job
    run_options: RunOptions


class JobProcess:
    def __init__(self, variables: Mapping[str, str] | None = None) -> None:
        self._variables = variables
        self._child: Child | None = None
        self._is_aborted = False

    def run(self, request: Request, progress: Progress) -> Finished:
        start, is_reusable = time.monotonic(), False
        if self._child is None or not self._child.is_alive:
            self.close()
            self._child = Child(self._variables)
        try:
            if self._is_aborted:
                self._child.kill()
            self._child.send(_run, request)
            finished: Finished = self._child.receive(max(_SILENCE_SECONDS, 2 * request.job.build_time_limit), progress)
            is_reusable = not scripts_of(request.job) and time.monotonic() - start < _SHORT_JOB_SECONDS
        except ChildError as error:
            problem = MachineError(f"The job's process failed: {error}. Run `tune` on it alone to see more.")
            return Finished(JobResult.failure(request.name, problem))
        except TunerError as error:
            return Finished(JobResult.failure(request.name, error))
        finally:
            if not is_reusable:
                self.close()
        return finished

    def abort(self) -> None:
        """From another thread, and for good."""
        self._is_aborted = True
        if child := self._child:
            child.kill(wait=False)

    def close(self) -> None:
        if self._child is not None:
            self._child.close()
            self._child = None
            remove_abandoned_work()


def describe_machine(gpu: int = 0) -> str:
    """A hash of the software and of that visible GPU."""
    device = cuda.device(gpu) if cuda.has_gpu() else None
    return digest_of(software(), device and (device.name, device.cuda_driver))


def _run(request: Request) -> Finished:
    try:
        request.job.policy_path.parent.mkdir(parents=True, exist_ok=True)
        result = run_job(request.job, request.run_options, notify)
    except OSError as error:
        raise for_users(error) from error
    is_conclusive = result.outcome.is_complete and not any(trial.gpu_was_busy for trial in result.outcome.trials)
    return Finished(_summarised(request.name, result), describe_machine() if result.policy or is_conclusive else None)


def _summarised(name: str, result: TuneResult) -> JobResult:
    """The figures of a pair are its decoder's."""
    if result.decoder:
        first, last = _summarised(name, replace(result, decoder=None)), _summarised(name, result.decoder)
        joined = {key: [*getattr(first, key), *getattr(last, key)] for key in ("cautions", "notes", "written")}
        return replace(last, message=f"encoder: {first.message}; decoder: {last.message}", **joined)  # type: ignore[arg-type]
    outcome, winner = result.outcome, result.outcome.winner
    lost = [trial for trial in outcome.trials if trial.failure and trial.state != "stopped"]
    return JobResult(
        name,
        "met" if winner else "missed",
        winner.candidate.label if winner else " ".join([*closest_lines(outcome), remedy(outcome)]),
        evidence=result.context.status if winner else None,
        median_ms=winner.latency.median_ms if winner and winner.latency else None,
        error_to_limit=float(winner.ratio()) if winner else None,
        gpu=result.context.environment.gpu,
        cautions=[*outcome.risks, *(f"{trial.candidate.label} was lost: {trial.failure}" for trial in lost)],
        notes=outcome.notes,
        written=result.written,
        storage=outcome.storage,
        study=outcome.study,
        exit_code=int(not winner),
    )
