"""The result of checking outputs."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from precision_tuner.graph.model import Array


@dataclass(frozen=True)
class Check:
    output: str
    rule: str
    error: float
    limit: float
    finding: str = ""  # what is wrong, where the error alone does not say
    items: int | None = None  # where the error is a share of so many, and is counted over several samples

    @classmethod
    def absolute(cls, output: str, rule: str, wrong: int, finding: str) -> "Check":
        """A rule that allows no wrong value at all."""
        return cls(output, rule, wrong, 0, finding)

    @classmethod
    def share(cls, output: str, kind: str, is_right: Array, least: float) -> "Check":
        """A rule that at least a share of the items must meet."""
        unfilled = cls(output, f"{kind}_mismatch", 0, round(1 - least, 12))
        return unfilled.counted(is_right.size - int(is_right.sum()), is_right.size)

    def counted(self, wrong: int, items: int) -> "Check":
        finding = f"{self.rule.partition('_')[0]} agreement is {items - wrong} of {items}, under {1 - self.limit:.1%}"
        return replace(self, error=round(wrong / max(1, items), 12), items=items, finding=finding)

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


def pooled(checks_by_case: Mapping[str, list[Check]]) -> dict[str, list[Check]]:
    """Each case's checks, with shares counted over the items of all these cases."""
    wrong: Counter[tuple[str, str]] = Counter()
    items: Counter[tuple[str, str]] = Counter()
    for check in (check for checks in checks_by_case.values() for check in checks):
        wrong[check.output, check.rule] += round(check.error * check.items) if check.items else 0
        items[check.output, check.rule] += check.items or 0

    def over_all(check: Check) -> Check:
        key = check.output, check.rule
        return check if check.items is None else check.counted(wrong[key], items[key])

    return {case: list(map(over_all, checks)) for case, checks in checks_by_case.items()}
