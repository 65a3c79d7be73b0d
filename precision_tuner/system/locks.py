"""Locks between processes. They are held on folders, which any user may open, and end with their holder."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

if sys.platform != "win32":
    import fcntl

_POLL_SECONDS = 0.02


@contextmanager
def locked(folder: Path, *, shared: bool = False, keep_waiting: Callable[[], bool] = lambda: False) -> Iterator[bool]:
    """Yield whether the lock was taken before `keep_waiting` gave up. None is, where the system has no such locks."""
    with ExitStack() as cleanup:
        is_held = False
        if sys.platform != "win32":
            with suppress(OSError):
                descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
                cleanup.callback(os.close, descriptor)
                while not (is_held := _take(descriptor, shared)) and keep_waiting():
                    time.sleep(_POLL_SECONDS)
        yield is_held


def _take(descriptor: int, shared: bool) -> bool:
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
