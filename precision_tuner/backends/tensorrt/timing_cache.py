"""Let a build reuse the kernel timings of the run's earlier builds."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from precision_tuner.backends.tensorrt.library import Library
from precision_tuner.formats.plan import Plan
from precision_tuner.system.files import Workspace


@contextmanager
def shared_timings(library: Library, config: Any, files: Workspace, plan: Plan) -> Iterator[None]:
    """Each build leaves a file of its own, so workers need no lock."""
    if library.is_rtx:  # it times no kernels
        yield
        return
    suffix = ".tf32-timings" if plan.uses_tf32 else ".fp32-timings"  # a cache holds for one setting of this flag
    cache = config.create_timing_cache(b"")
    for path in files.timing_caches.existing(suffix):
        if earlier := config.create_timing_cache(path.read_bytes()):  # 8.6.0 rejects some of its own
            cache.combine(earlier, False)
    config.set_timing_cache(cache, False)
    library.problems()
    yield
    unfinished = files.timing_caches.new_file(".unfinished")
    unfinished.write_bytes(cache.serialize())
    unfinished.rename(unfinished.with_suffix(suffix))
