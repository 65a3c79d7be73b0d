"""Run a batch's jobs side by side, skip the unchanged, and turn whatever goes wrong into that job's result."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace
from typing import Protocol

from precision_tuner.batches.job_process import Request
from precision_tuner.batches.jobs import Planned
from precision_tuner.batches.receipts import Receipt
from precision_tuner.batches.result import Finished, JobResult
from precision_tuner.commands.tune import RunOptions
from precision_tuner.system.errors import MachineError, TunerError, for_users, is_out_of_memory
from precision_tuner.trials.evaluator import Progress


class Scheduler(Protocol):
    width: int  # the jobs that it takes at once
    jobs_on_a_machine: int
    machines: set[str]  # a hash for each kind of GPU and software that it has

    def run(self, request: Request, progress: Progress) -> Finished: ...

    def abort(self) -> None:
        """End every `run`, now and later."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class BatchRunner:
    scheduler: Scheduler
    run_options: RunOptions
    progress: Progress

    def run(self, planned: list[Planned], report: Callable[[JobResult], None]) -> None:
        with ThreadPoolExecutor(self.scheduler.width) as threads:
            try:
                futures = {threads.submit(self._timed, one): one for one in planned}
                for future in as_completed(futures):
                    report(future.result())
                for future, one in futures.items():
                    if self.scheduler.width > 1 and _lacked_memory(future.result()):
                        self.progress(f"{one.name}: out of memory, so it is tried again alone")
                        report(threads.submit(self._timed, one).result())
            except BaseException:
                threads.shutdown(wait=False, cancel_futures=True)
                self.scheduler.abort()
                raise

    def _timed(self, planned: Planned) -> JobResult:
        start = time.monotonic()
        try:
            result = self._result(planned)
        except Exception as error:
            result = JobResult.failure(planned.name, for_users(error))
        return replace(result, job=planned.name, seconds=time.monotonic() - start)

    def _result(self, planned: Planned) -> JobResult:
        if isinstance(planned.job, TunerError):
            raise planned.job
        job = planned.job.model_copy(update={"backend": planned.job.backend or "tensorrt"})  # never a draft unasked
        receipt = Receipt(job)
        if not self.run_options.fresh and (earlier := receipt.earlier_result(self.scheduler.machines)):
            return earlier
        request = Request(planned.name, job, replace(self.run_options, jobs_here=self.scheduler.jobs_on_a_machine))
        prefix = f"{planned.name}: "
        finished = self.scheduler.run(request, lambda message: self.progress(prefix + message.removeprefix(prefix)))
        return receipt.keep(finished).result


def _lacked_memory(result: JobResult) -> bool:
    return result.exit_code == MachineError.exit_code and is_out_of_memory(result.message)
