"""An engine must write all of each output, and give the same answer twice."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from precision_tuner.accuracy.checks import Check, worst_of_each_rule
from precision_tuner.accuracy.gate import Gate
from precision_tuner.graph.model import Array, Tensors
from precision_tuner.system.cuda import NAN_FILL

FILLS = (NAN_FILL, 0x5A)  # outputs start as these bytes, since either alone may be the right integer or boolean
UNWRITTEN, UNSTABLE = "written", "repeatable"
PoisonedRun = Callable[[Tensors, int], Tensors]


def check_runs(gate: Gate, inputs: Tensors, reference: Tensors, run: PoisonedRun, runs: int) -> list[Check]:
    """The gate on every run that differs from the first. The two rules here appear only where they fail."""
    first = run(inputs, FILLS[0])
    checks = gate.check(inputs, reference, first)
    for _ in range(runs - 1):
        later = run(inputs, FILLS[1])
        changed = [name for name in gate.outputs if name in first and not _same(first[name], later[name])]
        if not changed:
            continue
        unwritten = {name: count for name in changed if (count := _count_unwritten(first[name], later[name]))}
        between = replace(gate, is_alone=True).check(inputs, reference | first, later)
        apart = {check.output for check in between if not check.passes}
        faults = [
            Check.absolute(name, UNWRITTEN, count, f"{count} of {first[name].size} values are never written")
            for name, count in unwritten.items()
        ]
        finding = "two runs on the same input differ by more than the accuracy limits allow"
        faults += [Check.absolute(name, UNSTABLE, 1, finding) for name in changed if name in apart - unwritten.keys()]
        if faults:
            return [*faults, *checks]
        checks = worst_of_each_rule([*checks, *gate.check(inputs, reference, later)])
    return checks


def _same(first: Array, later: Array) -> bool:
    return first.shape == later.shape and first.tobytes() == later.tobytes()


def _count_unwritten(first: Array, later: Array) -> int:
    if first.shape != later.shape:
        return 0
    untouched = [
        (np.frombuffer(array.tobytes(), np.uint8).reshape(-1, array.itemsize) == fill).all(axis=1)
        for array, fill in zip((first, later), FILLS, strict=True)
    ]
    return int(np.count_nonzero(untouched[0] & untouched[1]))
