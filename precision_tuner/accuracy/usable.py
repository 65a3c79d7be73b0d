"""Refuse limits that every engine would pass, or none."""

import numpy as np

from precision_tuner.accuracy.cases import Case, check_cases
from precision_tuner.accuracy.checks import worst
from precision_tuner.accuracy.gate import Gate
from precision_tuner.formats.limits import EVERY_OUTPUT
from precision_tuner.system.errors import InputError


def require_usable_metrics(gate: Gate, cases: list[Case]) -> None:
    """Try the job's metrics on the reference itself, before any build is spent on them."""
    transcripts = [one for case in cases if case.role == "search" for one in case.transcripts]
    if transcripts and not any(one.words for one in transcripts):
        raise InputError("Even in fp32 the samples give no words, so any engine would pass. Give other samples.")
    if not gate.limits.outputs:
        return
    results = cases[0].load()[1]
    unnamed = [name for name in gate.outputs if name not in gate.limits.outputs]
    has_floats = any(results[name].dtype.kind == "f" for name in gate.outputs)
    if unnamed and gate.limits.of(EVERY_OUTPUT).metrics and not has_floats:
        raise InputError(
            f"accuracy.outputs: {gate.limits.of(EVERY_OUTPUT).metrics[0]} for all outputs applies only to floats, and"
            f" the model has none. Name the output, as in --atol {unnamed[0]}:1, or remove the limit."
        )
    for name in gate.outputs:
        if (threshold := gate.limits.of(name).mask_threshold) is not None:
            sides = {side for case in cases for side in np.unique(case.load()[1][name] > threshold)}
            if len(sides) < 2:
                raise InputError(
                    f"accuracy.outputs: all values of {name!r} lie on one side of mask_threshold {threshold:g}, so"
                    " almost any engine would pass. Correct it."
                )
    checks = check_cases(cases, lambda case: case.check(gate, lambda _: case.load()[1]))
    for case in cases:
        if not (check := worst(checks[case.name])).passes:
            raise InputError(f"accuracy.outputs: even the fp32 result fails on {case.name} ({check}). Correct it.")
        empty = [check for check in checks[case.name] if check.is_share and not check.items]
        if case.role == "search" and empty:
            raise InputError(
                f"accuracy.outputs: the samples give {empty[0].output!r} nothing to match, so any engine would pass."
                " Give samples with detections, or lower min_score."
            )
        if case.role == "search" and (vacuous := [check for check in checks[case.name] if check.is_vacuous]):
            raise InputError(
                f"accuracy.outputs: almost any engine would pass on these samples ({vacuous[0]}). Give more samples,"
                " or check their labels."
            )
