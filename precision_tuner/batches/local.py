"""Spread jobs over the GPUs of this machine."""

import os
from collections import Counter
from collections.abc import Sequence
from threading import Lock

from precision_tuner.backends.machine import JOBS_ON_A_CPU, parallel_jobs
from precision_tuner.batches.job_process import JobProcess, Request, describe_machine
from precision_tuner.batches.result import Finished
from precision_tuner.system import cuda
from precision_tuner.system.errors import InputError
from precision_tuner.trials.evaluator import Progress

Gpus = str | int | Sequence[int] | None


class LocalScheduler:
    def __init__(self, gpus: Sequence[int], parallel: int | None, jobs: int) -> None:
        """With no `gpus`, jobs run on the CPU. `parallel` is for each GPU."""
        parallel = parallel or (parallel_jobs(len(gpus)) if gpus else JOBS_ON_A_CPU)
        places = [{"CUDA_VISIBLE_DEVICES": _visible_name(gpu)} for gpu in gpus] or [{}]
        self._place_of = {JobProcess(place): index for _ in range(parallel) for index, place in enumerate(places)}
        self._busy: set[JobProcess] = set()
        self._lock = Lock()
        self.width = self.jobs_on_a_machine = min(jobs, len(self._place_of))
        self.machines = set(map(describe_machine, gpus or [0]))

    def run(self, request: Request, progress: Progress) -> Finished:
        """On the GPU with the fewest jobs. At most `width` calls may be under way."""
        with self._lock:
            load = Counter(map(self._place_of.get, self._busy))
            idle = [process for process in self._place_of if process not in self._busy]
            process = min(idle, key=lambda process: load[self._place_of[process]])
            self._busy.add(process)
        try:
            return process.run(request, progress)
        finally:
            with self._lock:
                self._busy.remove(process)

    def abort(self) -> None:
        for process in self._place_of:
            process.abort()

    def close(self) -> None:
        for process in self._place_of:
            process.close()


def chosen_gpus(asked: Gpus) -> list[int]:
    """Numbered among the visible ones, as CUDA does."""
    visible = list(map(str, range(cuda.device_count())))
    if asked is None:
        return list(map(int, visible))
    names = [name.strip() for name in (str(asked).split(",") if isinstance(asked, str | int) else map(str, asked))]
    if not names or not set(names) <= set(visible):
        raise InputError(f"--gpus: the visible GPUs are numbered {','.join(visible)}, so {asked!r} is not among them.")
    return list(dict.fromkeys(map(int, names)))


def _visible_name(gpu: int) -> str:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return str(gpu) if listed is None else listed.split(",")[gpu].strip()
