"""Let Ctrl-C end a wait on threads, and leave no lock taken.

Python raises a signal's exception at any point, also where its own threading code has taken a lock and not yet entered
the block that releases it. It also sleeps through a signal that comes just before a wait, or goes to another thread.
So a signal is held while in such code, and a watcher nudges the main thread with SIGURG, which is otherwise ignored.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import wraps
from itertools import takewhile
from traceback import walk_stack
from types import FrameType
from typing import ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_UNSAFE_PACKAGES = {"threading", "concurrent", "subprocess", "_weakrefset"}  # the last one swallows exceptions
_OUR_PACKAGE = __name__.partition(".")[0]
_NUDGE_SECONDS = 0.02
_WAITING_SECONDS = 0.1  # a thread that stays in such code for this long is waiting


def safe_interrupts(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """For work that waits on threads. Only the main thread handles signals, and Windows cannot nudge it."""

    @wraps(function)
    def guarded(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        can_guard = sys.platform != "win32" and threading.current_thread() is threading.main_thread()
        if not can_guard or isinstance(signal.getsignal(signal.SIGURG), _Guard):
            return function(*arguments, **keywords)
        with (guard := _Guard()).installed():
            try:
                guard.may_raise = True
                return function(*arguments, **keywords)
            finally:
                guard.may_raise = False

    return guarded


class _Guard:
    def __init__(self) -> None:
        self.may_raise = False  # not while it is being installed or removed
        numbers = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
        self._handlers = {int(number): handler for number in numbers if callable(handler := signal.getsignal(number))}
        self._held_since: dict[int, float] = {}
        self._may_be_asleep = False
        self._process, self._thread = os.getpid(), threading.get_ident()

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as undo:
            undo.callback(self._release)
            for number in [*self._handlers, signal.SIGURG]:
                undo.callback(signal.signal, number, signal.signal(number, self) or signal.SIG_DFL)
            arrivals, wakeup = os.pipe()  # Python writes each signal to it, whichever thread takes that
            for end in (arrivals, wakeup):
                undo.callback(os.close, end)
                os.set_blocking(end, False)
            callers_wakeup, ended = signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False), threading.Event()
            watcher = threading.Thread(target=self._watch, args=(arrivals, callers_wakeup, ended), daemon=True)
            undo.callback(self._pass_on, arrivals, callers_wakeup)
            undo.callback(signal.set_wakeup_fd, callers_wakeup)
            watcher.start()
            undo.callback(watcher.join)
            undo.callback(ended.set)
            yield

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._may_be_asleep = False
        if number in self._handlers:
            self._held_since.setdefault(number, time.monotonic())
        if self.may_raise and self._held_since and self._is_safe(frame):
            self._release(frame)

    def _is_safe(self, frame: FrameType | None) -> bool:
        """Only what we called counts, since a process pool may have called us."""
        if frame is None or os.getpid() != self._process:  # a fork has no watcher
            return True
        modules = (caller.f_globals.get("__name__", "") for caller, _ in walk_stack(frame))
        packages = (module.partition(".")[0] for module in modules if module != __name__)
        if _UNSAFE_PACKAGES.isdisjoint(takewhile(lambda package: package != _OUR_PACKAGE, packages)):
            return True
        is_waiting = time.monotonic() - min(self._held_since.values(), default=0) > _WAITING_SECONDS
        return is_waiting and frame.f_code.co_name not in ("__enter__", "__exit__")

    def _release(self, frame: FrameType | None = None) -> None:
        held, self._held_since = self._held_since, {}
        with ExitStack() as calls:  # each runs, though an earlier one raises
            for number in reversed(held):
                calls.callback(self._handlers[number], number, frame)

    def _watch(self, arrivals: int, callers_wakeup: int, ended: threading.Event) -> None:
        while not ended.wait(_NUDGE_SECONDS):
            if self._handlers.keys() & self._pass_on(arrivals, callers_wakeup):
                self._may_be_asleep = True
            if self._may_be_asleep or self._held_since:
                signal.pthread_kill(self._thread, signal.SIGURG)

    @staticmethod
    def _pass_on(arrivals: int, callers_wakeup: int) -> bytes:
        """The signals since the last time, which an event loop of the caller's needs too."""
        numbers = b""
        with suppress(OSError):
            numbers = os.read(arrivals, 4096).replace(bytes([signal.SIGURG]), b"")
            if numbers and callers_wakeup != -1:
                os.write(callers_wakeup, numbers)
        return numbers
