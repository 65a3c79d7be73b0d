"""The time that a job and each of its builds may take."""

import math
import time


class Clock:
    def __init__(self, build_seconds: float, time_limit: float | None = None) -> None:
        self.build_seconds = build_seconds
        self._deadline, self._is_cancelled = time.monotonic() + (time_limit or math.inf), False

    @property
    def left(self) -> float:
        return 0 if self._is_cancelled else max(0, self._deadline - time.monotonic())

    @property
    def expired(self) -> bool:
        return self.left == 0

    def cancel(self) -> None:
        self._is_cancelled = True
