"""Let Ctrl-C end a wait on threads at once, and leave no lock taken.

Python raises a signal's exception at any point, also where its own threading code has taken a lock and not yet entered
the block that releases it. It also sleeps through a signal that comes just before a wait, or goes to another thread.
So such a signal is held, and the main thread is nudged until it is at a safe point.
"""

import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from traceback import walk_stack
from types import FrameType

_UNSAFE_PACKAGES = {"threading", "concurrent", "subprocess", "_weakrefset"}  # the last one swallows exceptions
_NUDGE_SECONDS = 0.02

Handler = Callable[[int, FrameType | None], object]


@contextmanager
def safe_interrupts() -> Iterator[None]:
    """For work that waits on threads. Only the main thread handles signals, and Windows cannot nudge it."""
    if sys.platform == "win32" or threading.current_thread() is not threading.main_thread() or _is_guarded():
        yield
        return
    numbers = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
    held = _HeldSignals({number: handler for number in numbers if callable(handler := signal.getsignal(number))})
    with ExitStack() as restore:
        restore.callback(held.release)
        for number, handler in ({signal.SIGURG: held} | dict.fromkeys(held.handlers, held)).items():
            restore.callback(signal.signal, number, signal.signal(number, handler) or signal.SIG_DFL)
        restore.enter_context(_nudging_after(set(held.handlers)))
        yield


def _is_guarded() -> bool:
    return isinstance(signal.getsignal(signal.SIGURG), _HeldSignals)


class _HeldSignals:
    """Handles the signals of `handlers`, and SIGURG as the nudge, which does nothing by default."""

    def __init__(self, handlers: dict[int, Handler]) -> None:
        self.handlers = handlers
        self._held: set[int] = set()
        self._last_place: tuple[FrameType, int] | None = None
        self._process = os.getpid()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if number in self.handlers:
            self._held.add(number)
        is_forked = os.getpid() != self._process  # where nothing nudges
        if frame is None or is_forked or _is_safe(frame) or (number == signal.SIGURG and self._is_waiting(frame)):
            self.release(frame)

    def _is_waiting(self, frame: FrameType) -> bool:
        """It has not moved since the last nudge."""
        before, self._last_place = self._last_place, (frame, frame.f_lasti)
        return before == self._last_place

    def release(self, frame: FrameType | None = None) -> None:
        self._last_place = None
        while self._held:
            number = self._held.pop()
            self.handlers[number](number, frame)


def _is_safe(frame: FrameType) -> bool:
    """Only what we called counts, since a process pool may have called us."""
    for caller, _ in walk_stack(frame):
        module = caller.f_globals.get("__name__", "")
        if module == __name__ or (package := module.partition(".")[0]) in _UNSAFE_PACKAGES:
            return False
        if package == __package__:
            break
    return True


@contextmanager
def _nudging_after(numbers: set[int]) -> Iterator[None]:
    """From the first of these signals on. Python writes each signal to the wakeup socket, whichever thread takes it."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    earlier_wakeup = signal.set_wakeup_fd(writer.fileno())

    def watch() -> None:
        while True:
            try:
                if not (received := reader.recv(1)):
                    return
                if received[0] in numbers:
                    reader.settimeout(_NUDGE_SECONDS)
                if earlier_wakeup != -1 and received[0] != signal.SIGURG:  # an event loop's
                    with suppress(OSError):
                        os.write(earlier_wakeup, received)
            except TimeoutError:
                signal.pthread_kill(main_thread, signal.SIGURG)

    main_thread, watcher = threading.get_ident(), threading.Thread(target=watch, daemon=True)
    reader.settimeout(None)  # whatever the process's default
    with reader, writer:
        try:
            watcher.start()
            yield
        finally:
            signal.set_wakeup_fd(earlier_wakeup)
            writer.shutdown(socket.SHUT_WR)
            watcher.join()
