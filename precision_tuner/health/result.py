"""What `tune doctor` found, as text that is safe to share."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from precision_tuner.health.installation import Installation, Problem
from precision_tuner.system.errors import printable
from precision_tuner.system.version import __version__

_PATH = re.compile(r"""(?<![\w.\]])(?:[A-Za-z]:)?[/\\][^'":,;()]*[^'":,;()\s]""")  # which may hold spaces


@dataclass(frozen=True)
class Outcome:
    subject: str
    verdict: Literal["works", "absent", "narrowed", "fails"]
    detail: str


@dataclass(frozen=True)
class DoctorResult:
    installation: Installation
    problems: list[Problem]
    gpu: str | None = None  # where engines were built
    builder: str | None = None  # TensorRT's version and lowering
    outcomes: list[Outcome] = field(default_factory=list)

    @property
    def has_faults(self) -> bool:
        return bool(self.problems) or any(outcome.verdict == "fails" for outcome in self.outcomes)

    @property
    def passed(self) -> bool:
        return bool(self.outcomes) and not self.has_faults


def doctor_lines(result: DoctorResult) -> Iterator[str]:
    """A library's message may hold a path, and so a user's name."""
    return (printable(_PATH.sub("(a path)", line)) for line in _lines(result))


def _lines(result: DoctorResult) -> Iterator[str]:
    found = result.installation
    yield f"precision-tuner {__version__}, {found.system}{' (Jetson)' * found.is_jetson}"
    yield f"Packages: {', '.join(f'{name} {version}' for name, version in found.packages.items())}"
    yield f"Driver: for CUDA {found.driver_cuda}" if found.driver_cuda else "Driver: no NVIDIA GPU is visible"
    yield from [f"GPU: {result.gpu}", f"Builder: {result.builder}"] if result.gpu else ()
    yield from (f"  {one.subject}: {one.verdict} ({one.detail})" for one in result.outcomes)
    for problem in result.problems:
        yield from [f"Problem: {problem.finding}.", f"  To mend it: {problem.remedy}"]
    if result.problems:
        yield "Mend that, and run `tune doctor` again."
    elif result.has_faults:
        yield "This TensorRT fails a check. Try another version, or leave that type out of --precisions."
    else:
        yield "This machine can tune." if result.passed else "Without a GPU, this machine can make only drafts."
