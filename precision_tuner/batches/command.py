"""`tune batch`: many jobs, unattended."""

import os
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

from precision_tuner.batches.find import find_sources
from precision_tuner.batches.jobs import Planned, kept_apart, plan_jobs
from precision_tuner.batches.local import Gpus, LocalScheduler, chosen_gpus
from precision_tuner.batches.ray_cluster import RayScheduler
from precision_tuner.batches.result import BatchResult, JobResult
from precision_tuner.batches.runner import BatchRunner, Scheduler
from precision_tuner.batches.summary import SummaryFile, summary_destination
from precision_tuner.commands.settings import require_values
from precision_tuner.commands.tune import RunOptions
from precision_tuner.formats.job import Job, is_job_file
from precision_tuner.system import cuda
from precision_tuner.system.errors import InputError, no_gpu
from precision_tuner.system.interrupts import safe_interrupts
from precision_tuner.trials.evaluator import Progress


@safe_interrupts
def batch(
    sources: Iterable[str | Path] | str | Path = ".",
    *,
    defaults: str | Path | None = None,
    output: str | Path | None = None,
    gpus: Gpus = None,
    parallel: int | None = None,
    ray: str | None = None,
    storage: str | None = None,
    fresh: bool = False,
    force: bool = False,
    summary: str | Path | None = None,
    progress: Progress = lambda _: None,
    on_change: Callable[[BatchResult], None] = lambda _: None,
    **options: Any,
) -> BatchResult:
    """Tune job files, models and folders of them. A job that fails is a result, not an exception.

    `defaults` is a file of job keys that jobs override, and `options` override jobs. `output` is a folder for the
    policies. `on_change` gets the results so far: at the start, after each job, and on an interruption.
    """
    require_values(defaults=defaults, output=output, gpus=gpus, ray=ray, storage=storage, summary=summary)
    summaries = [summary_destination(Path(summary))] if summary else []
    for earlier in summaries:
        earlier.remove_earlier()
    if parallel is not None and parallel < 1:
        raise InputError(f"--parallel: {parallel} is no number of jobs. Give 1 or more.")
    if ray is not None and gpus is not None:
        raise InputError("--gpus names GPUs of this machine, and Ray chooses its own. Drop one of the two.")
    if ray is not None and str(storage).startswith("sqlite"):
        raise InputError("--storage: Ray's nodes cannot share an SQLite file. Give a PostgreSQL URL, or none.")
    if output and not Path(output).is_dir() and (Path(output).exists() or is_job_file(str(output))):
        raise InputError(f"{output} names a file. For a batch, give -o a folder.")
    start, shared = time.monotonic(), Path(defaults) if defaults else None
    found = find_sources([sources] if isinstance(sources, str | os.PathLike) else sources, shared)
    if not found:
        raise InputError("The batch is empty. Name job files, models or folders.")
    planned = list(plan_jobs(found, shared, options, Path(output) if output else None))
    planned = kept_apart(planned, summaries, shared, force=force)
    run_options = RunOptions(force, fresh, storage)
    run_options.require_usable()
    results = {one.name: JobResult(one.name, "not finished", exit_code=None) for one in planned}

    def so_far() -> BatchResult:
        return BatchResult(list(results.values()), time.monotonic() - start)

    def report(result: JobResult) -> None:
        results[result.job] = result
        done = sum(one.outcome != "not finished" for one in results.values())
        outcome = f"{result.outcome}{' (unchanged, so skipped)' * result.skipped}"
        progress(f"[{done}/{len(results)}] {result.job}: {outcome}: {result.message}")
        tell()

    with closing(_scheduler(planned, gpus, parallel, ray)) as scheduler, closing(SummaryFile(summaries)) as file:

        def tell() -> None:
            file.update(so_far())
            on_change(so_far())

        tell()
        try:
            BatchRunner(scheduler, run_options, progress).run(planned, report)
        except BaseException:
            tell()
            raise
        file.update(result := so_far())
    return result


def _scheduler(planned: list[Planned], gpus: Gpus, parallel: int | None, ray: str | None) -> Scheduler:
    needs_gpus = any(one.job.backend != "emulate" for one in planned if isinstance(one.job, Job))
    if ray is not None:
        return RayScheduler(ray, needs_gpus, parallel, len(planned))
    if (needs_gpus or gpus is not None) and not cuda.has_gpu():
        raise no_gpu("A batch", f"pass `--backend emulate`{' and no --gpus' * (gpus is not None)} for drafts")
    return LocalScheduler(chosen_gpus(gpus) if needs_gpus or gpus is not None else [], parallel, len(planned))
