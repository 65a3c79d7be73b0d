"""GPU compute time as trtexec 11 takes it: warmed up, between CUDA events, without transfers."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from precision_tuner.backends.protocol import Latency
from precision_tuner.system import cuda

_WARM_UP_SHARE = 0.4
_LEAST_LAUNCHES = 10
_LAUNCHES_IN_FLIGHT = 2  # the GPU never waits for the host to read a result

Launch = Callable[[], object]


def measure(launch: Launch, seconds: float, *, cuda_graph: bool) -> Latency:
    """Time `launch`, which enqueues one inference on this process's stream."""
    _time_launches(launch, _WARM_UP_SHARE * seconds, least=1)
    times = _time_launches(launch, seconds, least=_LEAST_LAUNCHES)
    return Latency(float(np.median(times)), float(np.percentile(times, 99)), cuda_graph)


def _time_launches(launch: Launch, seconds: float, least: int) -> list[float]:
    with ExitStack() as cleanup:
        events = [cuda.call("cuEventCreate", 0) for _ in range(2 * _LAUNCHES_IN_FLIGHT)]
        for event in events:
            cleanup.callback(cuda.call, "cuEventDestroy", event)
        cleanup.callback(cuda.synchronize)
        times: list[float] = []
        launched, end = 0, time.monotonic() + seconds
        while len(times) < least or time.monotonic() < end:
            slot = 2 * (launched % _LAUNCHES_IN_FLIGHT)
            start, stop = events[slot : slot + 2]
            if launched >= _LAUNCHES_IN_FLIGHT:
                cuda.call("cuEventSynchronize", stop)
                times.append(cuda.call("cuEventElapsedTime", start, stop))
            cuda.call("cuEventRecord", start, cuda.stream())
            launch()
            cuda.call("cuEventRecord", stop, cuda.stream())
            launched += 1
        return times


@contextmanager
def captured(launch: Launch) -> Iterator[Launch | None]:
    """`launch` as a CUDA graph, or None where its work cannot be captured."""
    launch()  # the first run at a shape allocates, which capture forbids
    cuda.synchronize()
    with ExitStack() as cleanup:
        try:
            cuda.begin_capture()
            try:
                launch()
            finally:
                graph = cuda.call("cuStreamEndCapture", cuda.stream())
                cleanup.callback(cuda.call, "cuGraphDestroy", graph)
            executable = cuda.call("cuGraphInstantiate", graph, 0)
        except RuntimeError:
            yield None
        else:
            cleanup.callback(cuda.call, "cuGraphExecDestroy", executable)
            yield lambda: cuda.call("cuGraphLaunch", executable, cuda.stream())
