"""Top-1 agreement: how often an output's best score is where the reference's is."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from precision_tuner.accuracy.checks import Check
from precision_tuner.graph.model import Array

RULE = "top1_mismatch"


def check_top1(name: str, reference: Array, actual: Array, agreement: float, used: Array | None) -> Check:
    """Along the last axis. Scores that tie exactly in the reference are equally right."""
    picked = np.take_along_axis(reference, actual.argmax(axis=-1, keepdims=True), -1)[..., 0]
    wrong = picked != reference.max(axis=-1)
    if used is not None:
        wrong = wrong[np.broadcast_to(used.any(axis=-1), wrong.shape)]
    return Check(name, RULE, float(np.mean(wrong)), round(1 - agreement, 12), rows=wrong.size)


def pooled(checks_by_case: Mapping[str, list[Check]]) -> dict[str, list[Check]]:
    """Each case's checks, with agreement counted over the rows of all these cases."""
    wrong: dict[str, int] = {}
    rows: dict[str, int] = {}
    for check in (check for checks in checks_by_case.values() for check in checks if check.rows):
        wrong[check.output] = wrong.get(check.output, 0) + round(check.error * check.rows)
        rows[check.output] = rows.get(check.output, 0) + check.rows

    def over_all(check: Check) -> Check:
        count, total = wrong[check.output], rows[check.output]
        finding = f"top-1 agrees on {total - count} of {total} rows, where {1 - check.limit:.1%} must"
        return replace(check, error=round(count / total, 12), rows=total, finding=finding)

    return {case: [over_all(one) if one.rows else one for one in checks] for case, checks in checks_by_case.items()}
