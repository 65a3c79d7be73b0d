"""Take turns on a GPU with the other `tune` processes of this machine: many may build, or one may time.

Work holds the lock `use`, shared or alone. To get it alone, first join `queue`, which new builds must find empty.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from precision_tuner.system import cuda
from precision_tuner.system.locks import locked

PATIENCE_SECONDS = 3600  # twice the usual limit on a build: by then the holder is suspended
_WORTH_SAYING_SECONDS = 2
_SAY_AGAIN_SECONDS = 120


class _Wait:
    def __init__(self, say: Callable[[], None] | None = None, gives_up: Callable[[], bool] = lambda: False) -> None:
        self._say, self._gives_up, self._start = say, gives_up, time.monotonic()
        self._next_saying: float = _WORTH_SAYING_SECONDS
        self.ran_out = False

    def goes_on(self) -> bool:
        waited = time.monotonic() - self._start
        if self._say and waited > self._next_saying:
            self._say()
            self._next_saying = waited + _SAY_AGAIN_SECONDS
        self.ran_out = waited > PATIENCE_SECONDS or self._gives_up()
        return not self.ran_out


def between_timings(say_waiting: Callable[[], None] | None = None) -> AbstractContextManager[bool]:
    """For short work, which need not queue."""
    return locked(_lock("use"), shared=True, keep_waiting=_Wait(say_waiting).goes_on)


@contextmanager
def building(say_waiting: Callable[[], None] | None = None, gives_up: Callable[[], bool] = bool) -> Iterator[None]:
    wait = _Wait(say_waiting, gives_up)
    with ExitStack() as held:
        with locked(_lock("queue"), keep_waiting=wait.goes_on):
            held.enter_context(locked(_lock("use"), shared=True, keep_waiting=wait.goes_on))
        yield


@contextmanager
def alone(say_waiting: Callable[[], None] | None = None, gives_up: Callable[[], bool] = bool) -> Iterator[bool]:
    """Yield False if the others never left."""
    wait = _Wait(say_waiting, gives_up)
    queued = locked(_lock("queue"), shared=True, keep_waiting=wait.goes_on)
    with queued, locked(_lock("use"), keep_waiting=wait.goes_on):
        yield not wait.ran_out


def _lock(name: str) -> Path:
    """Not under TMPDIR, which differs between users."""
    gpu = cuda.device().pci_bus_id if cuda.has_gpu() else "none"
    folder = Path(os.environ.get("PRECISION_TUNER_LOCKS") or "/tmp", f"precision-tuner-gpu-{gpu}-{name}")
    with suppress(OSError):
        folder.mkdir(parents=True)
        folder.chmod(0o755)
    return folder
