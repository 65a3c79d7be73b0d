"""What became of one job, in a form that is small and can travel."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from precision_tuner.formats.policy import Status
from precision_tuner.system.errors import TunerError


@dataclass(frozen=True)
class JobResult:
    job: str
    outcome: Literal["met", "missed", "failed", "not finished"]
    message: str = ""  # the winner, the closest candidates, or the error
    evidence: Status | None = None
    median_ms: float | None = None
    error_to_limit: float | None = None
    gpu: str | None = None
    cautions: list[str] = field(default_factory=list)  # about the policy
    notes: list[str] = field(default_factory=list)  # about the search
    written: list[Path] = field(default_factory=list)  # the policy first
    storage: str | None = None
    study: str | None = None
    exit_code: int | None = 0  # that `tune` would give for it
    seconds: float = 0
    skipped: bool = False  # as unchanged, so this is an earlier run's result

    @classmethod
    def failure(cls, job: str, error: TunerError) -> "JobResult":
        return cls(job, "failed", str(error), exit_code=error.exit_code)


@dataclass(frozen=True)
class Finished:
    result: JobResult
    machine: str | None = None  # a hash of the GPU and software, if the same would come of running it there again


@dataclass(frozen=True)
class BatchResult:
    jobs: list[JobResult]
    seconds: float

    @property
    def passed(self) -> bool:
        """Whether every job met its goals."""
        return all(job.outcome == "met" for job in self.jobs)
