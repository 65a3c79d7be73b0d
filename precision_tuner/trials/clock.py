"""The time that a job and each of its builds may take."""

import math
import time
from dataclasses import dataclass

from precision_tuner.formats.job import Job


@dataclass
class Clock:
    build_seconds: float
    deadline: float = math.inf  # on time.monotonic

    @classmethod
    def of(cls, job: Job) -> "Clock":
        return cls(job.build_time_limit, time.monotonic() + (job.time_limit or math.inf))

    @property
    def left(self) -> float:
        return max(0, self.deadline - time.monotonic())

    @property
    def expired(self) -> bool:
        return self.left == 0

    def allowance(self) -> float:
        return min(self.build_seconds, self.left)
