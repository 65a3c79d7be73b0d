"""The result of checking outputs."""

import math
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Check:
    output: str
    rule: str
    error: float
    limit: float
    finding: str = ""  # what is wrong, where the error alone does not say
    rows: int = 0  # where the error is a share of rows, and is counted over several samples

    @classmethod
    def absolute(cls, output: str, rule: str, wrong: int, finding: str) -> "Check":
        """A rule that allows no wrong value at all."""
        return cls(output, rule, wrong, 0, finding)

    @property
    def ratio(self) -> float:
        """Error over limit: at most 1 passes."""
        if self.error == 0:
            return 0.0
        return self.error / self.limit if self.limit and not math.isnan(self.error) else math.inf

    def __str__(self) -> str:
        return f"{self.output}: {self.finding or f'{self.rule} error {self.error:.2g}, limit {self.limit:g}'}"


def worst(checks: Iterable[Check]) -> Check:
    return max(checks, key=lambda check: check.ratio)
