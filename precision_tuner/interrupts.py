"""Keep Ctrl-C from leaving a lock taken.

Python raises a signal's exception at any point, also where its own threading code has taken a lock and not yet entered
the block that releases it. Other threads would then wait for ever. So a signal that lands there is sent again shortly.
"""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import takewhile
from traceback import walk_stack
from types import FrameType

_LOCKING_PACKAGES = {"threading", "concurrent", "subprocess"}
_DELAY_SECONDS = 0.02

Handler = Callable[[int, FrameType | None], object]


@contextmanager
def safe_interrupts() -> Iterator[None]:
    """For work that waits on threads. Only the main thread gets signals, and Windows cannot send one again."""
    with ExitStack() as restore:
        if sys.platform != "win32" and threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if callable(handler := signal.getsignal(number)):
                    restore.callback(signal.signal, number, handler)
                    signal.signal(number, _Postponing(handler))
        yield


class _Postponing:
    def __init__(self, handler: Handler) -> None:
        self._handler = handler
        self._last_place: tuple[FrameType, int] | None = None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        """A thread that has not moved since the last time is waiting, which is safe to interrupt."""
        if frame is None or not _may_hold_a_lock(frame) or (frame, frame.f_lasti) == self._last_place:
            self._last_place = None
            self._handler(number, frame)
            return
        self._last_place = frame, frame.f_lasti
        again = threading.Timer(_DELAY_SECONDS, signal.pthread_kill, (threading.get_ident(), number))
        again.daemon = True
        again.start()


def _may_hold_a_lock(frame: FrameType) -> bool:
    """Only what we called counts, since a process pool may have called us."""
    packages = (caller.f_globals.get("__name__", "").partition(".")[0] for caller, _ in walk_stack(frame))
    return not _LOCKING_PACKAGES.isdisjoint(takewhile(lambda package: package != __package__, packages))
