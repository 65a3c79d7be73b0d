"""Run jobs as tasks on a Ray cluster that exists already."""

import logging
import math
import os
import socket
import time
from threading import Event
from typing import Any
from urllib.parse import urlsplit

from precision_tuner.backends.machine import JOBS_ON_A_CPU, JOBS_PER_GPU
from precision_tuner.batches.job_process import Request, describe_machine
from precision_tuner.batches.packed_job import PackedJob, run_packed_job, unpack_results
from precision_tuner.batches.result import Finished
from precision_tuner.system.errors import InputError, MachineError, summary
from precision_tuner.system.version import __version__
from precision_tuner.trials.evaluator import Progress

_SMALLEST_SHARE = 0.001  # of a GPU
_CONNECT_SECONDS = 15
_PROBE_SECONDS = 60
_POLL_SECONDS = 1
_WITHOUT_NODES_SECONDS = 1800


class RayScheduler:
    def __init__(self, address: str, needs_gpus: bool, parallel: int | None, jobs: int) -> None:
        """`parallel` is for each GPU, or without GPUs for each node."""
        self._ray = ray = _import_ray()
        self._is_aborted = Event()
        self._is_ours = not ray.is_initialized()
        if self._is_ours:
            _connect(ray, address)
        try:
            self._resource = resource = "GPU" if needs_gpus else "CPU"
            self._last_had_nodes = time.monotonic()
            nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get(resource)]
            if not nodes:
                raise MachineError(f"No Ray node has a {resource}. Add one, or pass `--backend emulate` for drafts.")
            places = int(sum(node["Resources"]["GPU"] for node in nodes)) if needs_gpus else len(nodes)
            # Ray fills one GPU before the next, so a job takes as large a share as leaves none waiting.
            each = min(parallel or (JOBS_PER_GPU if needs_gpus else JOBS_ON_A_CPU), math.ceil(jobs / places))
            self._gpu_share = needs_gpus * math.floor(1 / each / _SMALLEST_SHARE) * _SMALLEST_SHARE
            self.width = min(jobs, each * places)
            self.jobs_on_a_machine = min(self.width, each * math.ceil(places / len(nodes)))
            self.machines = self._probe(nodes, needs_gpus)
        except BaseException:
            self.close()
            raise

    def _probe(self, nodes: list[dict[str, Any]], needs_gpus: bool) -> set[str]:
        """A node whose GPUs are all taken may not answer. Its jobs are then run again, not skipped."""
        ray = self._ray
        probe = ray.remote(num_cpus=0, num_gpus=needs_gpus * _SMALLEST_SHARE)(_describe_node)
        pin = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
        probes = [probe.options(scheduling_strategy=pin(node["NodeID"], soft=False)).remote() for node in nodes]
        answered, waiting = ray.wait(probes, num_returns=len(probes), timeout=_PROBE_SECONDS)
        for task in waiting:
            ray.cancel(task)
        remedy = f"Install precision-tuner {__version__} on every node."
        try:
            answers = ray.get(answered)
        except ray.exceptions.RayError as error:
            raise MachineError(f"A Ray node cannot run precision-tuner: {_last_line(error)}. {remedy}") from error
        if others := {version for version, _ in answers} - {__version__}:
            raise MachineError(f"A Ray node has precision-tuner {min(others)}. {remedy}")
        return {machine for _, machine in answers}

    def run(self, request: Request, progress: Progress) -> Finished:
        """Ray forwards the job's progress to stderr, and runs it again if its node is lost."""
        ray = self._ray
        function = ray.remote(run_packed_job).options(num_gpus=self._gpu_share, scheduling_strategy="SPREAD")
        task = function.remote(packed := PackedJob.packed(request))
        progress("sent to Ray")
        while not ray.wait([task], timeout=_POLL_SECONDS)[0]:
            if ray.cluster_resources().get(self._resource):
                self._last_had_nodes = time.monotonic()
            if self._is_aborted.is_set() or time.monotonic() - self._last_had_nodes > _WITHOUT_NODES_SECONDS:
                ray.cancel(task, force=True)
                raise MachineError(f"The Ray cluster has lost every {self._resource}. Restore one, and run it again.")
        try:
            finished, files = ray.get(task)
        except ray.exceptions.RayError as error:
            raise MachineError(f"Its Ray task failed: {_last_line(error)}. Check the node's logs.") from error
        return unpack_results(request, packed.files, finished, files)

    def abort(self) -> None:
        self._is_aborted.set()

    def close(self) -> None:
        if self._is_ours:
            self._ray.shutdown()


def _import_ray() -> Any:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ.setdefault("RAY_COLOR_PREFIX", "0")
    try:
        import ray
    except ImportError as error:
        raise MachineError("--ray needs Ray. Run `pip install ray`, with the version that the cluster has.") from error
    return ray


def _connect(ray: Any, address: str) -> None:
    if address.strip() in ("", "local"):  # for which Ray would start one
        raise InputError("--ray: give the address of a running cluster, such as head:6379, or `auto`.")
    try:
        server = urlsplit(address if "://" in address else f"//{address}")
        if server.port:  # Ray itself would keep trying for many minutes
            socket.create_connection((str(server.hostname), server.port), _CONNECT_SECONDS).close()
        ray.init(address, logging_level=logging.ERROR)
    except Exception as error:
        raise MachineError(
            f"Cannot join the Ray cluster at {address}: {summary(error).rstrip('.')}. Check it with `ray status`."
        ) from error


def _describe_node() -> tuple[str, str]:
    return __version__, describe_machine()


def _last_line(error: Exception) -> str:
    return summary(str(error).strip().rpartition("\n")[2]).rstrip(".")
