"""The result of checking outputs."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from precision_tuner.graph.model import Array

NEAR_TIES = "near_ties"
_MOST_FLIPPED = 0.02
_BORROWED_VALUES = 8


@dataclass(frozen=True)
class Check:
    """Shares, near-ties, scores and the errors of small outputs take several samples into account."""

    output: str
    rule: str
    error: float
    limit: float
    finding: str = ""  # what is wrong, where the error alone does not say
    items: int | None = None  # how many results were counted
    wrong: int = 0  # among those
    values: int | None = None  # of how many values the error is the RMS
    score: float | None = None  # over several samples, in the metric's own terms
    is_vacuous: bool = False  # on these samples any engine would pass, for the reason in `finding`

    @classmethod
    def absolute(cls, output: str, rule: str, wrong: int, finding: str) -> "Check":
        """A rule that allows no wrong value at all."""
        return cls(output, rule, wrong, 0, finding)

    @classmethod
    def share(cls, output: str, kind: str, is_right: Array, least: float) -> "Check":
        """A rule that at least a share of the items must meet."""
        unfilled = cls(output, f"{kind}_mismatch", 0, round(1 - least, 12))
        return unfilled.counted(is_right.size - int(is_right.sum()), is_right.size)

    @classmethod
    def vacuous(cls, output: str, rule: str, finding: str) -> "Check":
        return cls(output, rule, 0, 0, finding, is_vacuous=True)

    @classmethod
    def near_ties(cls, output: str, is_flipped: Array) -> "Check":
        """The cap on results that differ and are excused as near-ties."""
        return cls(output, NEAR_TIES, 0, 0).counted(int(is_flipped.sum()), is_flipped.size)

    @property
    def is_share(self) -> bool:
        return self.items is not None and not self.rule.startswith(NEAR_TIES)

    def counted(self, wrong: int, items: int) -> "Check":
        if self.rule.startswith(NEAR_TIES):
            error: float = max(0, wrong - max(1, int(_MOST_FLIPPED * items)))
            finding = f"{wrong} of {items} results differ, too many for near-ties"
        else:
            error, kind = round(wrong / max(1, items), 12), self.rule.partition("_")[0]
            finding = f"{kind} agreement is {items - wrong} of {items}, under {1 - self.limit:.1%}"
        return replace(self, error=error, items=items, wrong=wrong, finding=finding)

    @property
    def ratio(self) -> float:
        """Error over limit: at most 1 passes."""
        if self.error == 0:
            return 0.0
        return self.error / self.limit if self.limit and not math.isnan(self.error) else math.inf

    @property
    def passes(self) -> bool:
        return self.ratio <= 1

    def __str__(self) -> str:
        return f"{self.output}: {self.finding or f'{self.rule} error {self.error:.2g}, limit {self.limit:g}'}"


@dataclass(frozen=True)
class Part(Check):
    """What one sample gives a rule that needs them all. It passes, until `pooled` puts the verdict in its place."""

    error: float = 0
    limit: float = 0
    content: Any = field(default=None, compare=False)
    judge: Callable[[list[Any]], list[Check]] = field(default=list, compare=False)  # of every sample's content
    fallback: tuple[Check, ...] = ()  # for where the samples are too few for a verdict


def worst(checks: Iterable[Check]) -> Check:
    return max(checks, key=lambda check: (check.ratio, check.wrong))


def is_malformed(checks: Iterable[Check]) -> bool:
    """Whether the results have already failed in a way that leaves nothing to measure."""
    return any(check.error and check.rule in ("shape", "finite") for check in checks)


def worst_of_each_rule(checks: Iterable[Check]) -> list[Check]:
    """One for each output and rule, since they are added up over the cases."""
    return list(map(worst, grouped_by_rule(checks).values()))


def grouped_by_rule(checks: Iterable[Check]) -> dict[tuple[str, str], list[Check]]:
    by_rule: dict[tuple[str, str], list[Check]] = {}
    for check in checks:
        by_rule.setdefault((check.output, check.rule), []).append(check)
    return by_rule


def pooled(checks_by_case: Mapping[str, list[Check]]) -> dict[str, list[Check]]:
    """Each case's checks, with items counted over all these cases.

    The RMS of very few values is one noisy draw, and the worst of many such draws would fail a healthy model. So each
    borrows some values with the error of the average case. That leaves large outputs and steady errors as they are.
    """
    by_rule = grouped_by_rule(check for checks in checks_by_case.values() for check in checks)
    wrong = {key: sum(check.wrong for check in checks) for key, checks in by_rule.items()}
    items = {key: sum(check.items or 0 for check in checks) for key, checks in by_rule.items()}
    mean_squares = {key: _mean_square(checks) for key, checks in by_rule.items()}
    parts = {key: found for key, checks in by_rule.items() if (found := [c for c in checks if isinstance(c, Part)])}
    verdicts = {key: found[0].judge([part.content for part in found]) for key, found in parts.items()}

    def over_all(check: Check) -> Check:
        key = check.output, check.rule
        if check.items is not None:
            return check.counted(wrong[key], items[key])
        if not check.values:
            return check
        squares = check.values * check.error**2 + _BORROWED_VALUES * mean_squares[key]
        return replace(check, error=math.sqrt(squares / (check.values + _BORROWED_VALUES)))

    def settled(check: Check) -> list[Check]:
        if not isinstance(check, Part):
            return [over_all(check)]
        verdict = verdicts[check.output, check.rule]
        return [*verdict, *(check.fallback if verdict[0].is_vacuous else ())]

    return {case: [one for check in checks for one in settled(check)] for case, checks in checks_by_case.items()}


def _mean_square(checks: list[Check]) -> float:
    """Capped, so that one case that is far off does not fail the others."""
    return sum(min(check.error, 3 * check.limit) ** 2 for check in checks) / len(checks)
