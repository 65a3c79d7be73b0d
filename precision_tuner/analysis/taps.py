"""How much error each segment of an engine adds, whatever its cause.

The engine is built with a tap, an extra output, at the end of each segment. The fp32 model is then resumed from the
engine's values at one tap after another. What each further tap changes in the outputs is that segment's doing.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise

import numpy as np
from onnx import TensorProto

from precision_tuner.accuracy.cases import Case
from precision_tuner.accuracy.graded import Grader
from precision_tuner.graph import sessions
from precision_tuner.graph.extract import with_outputs
from precision_tuner.graph.model import Array, Model, Run, Tensors
from precision_tuner.graph.surgery import Surgery

SegmentErrors = dict[str, list[float]]  # by case, one for each tap and one for the rest of the model


def segment_errors(model: Model, taps: Sequence[str], grader: Grader, cases: list[Case], engine: Run) -> SegmentErrors:
    """In the grader's units. `engine` gives the taps and the grader's scores besides the outputs."""
    resumable = _Resumable(with_outputs(model, grader.scores), taps)

    def errors(case: Case) -> Iterator[float]:
        inputs, reference = case.load()
        tapped = engine(inputs)
        resumed = sessions.side_by_side(lambda count: resumable.run(inputs, tapped, count), range(1, len(taps) + 1))
        for before, after in pairwise([reference, *resumed, tapped]):
            names = [name for name in grader.gate.outputs if name in before and name in after]
            step = {name: _with_step(reference[name], before[name], after[name]) for name in names}
            yield grader.error(case, step) if before else 0.0  # a run that broke hides all that comes later

    return {case.name: list(errors(case)) for case in cases}


def squared_errors(errors: SegmentErrors) -> list[float]:
    """For each segment, summed over the cases."""
    return np.square(list(errors.values())).sum(axis=0).tolist()


def worst_segment(taps: Sequence[str], errors: SegmentErrors) -> str:
    """In words."""
    squares = squared_errors(errors)
    worst = squares.index(max(squares))
    start, end = ["the inputs", *taps][worst], [*taps, "the outputs"][worst]
    return f"{max(squares) / (sum(squares) or 1):.0%} of the squared error arises between {start} and {end}"


def _with_step(reference: Array, before: Array, after: Array) -> Array:
    """The reference, with only the error that `after` has beyond `before`."""
    if before.shape != after.shape:
        return after
    is_same = (before == after) | ((before != before) & (after != after))
    if reference.shape != after.shape:
        return reference if is_same.all() else after
    with np.errstate(all="ignore"):
        return np.where(is_same, reference, reference + (after - before) if after.dtype.kind == "f" else after)


class _Resumable:
    """The fp32 model, in which each tap's tensor can be fed instead of computed."""

    def __init__(self, model: Model, taps: Sequence[str]) -> None:
        surgery, self._inputs = Surgery(model), {}
        for tap in taps:
            node = surgery.nodes[model.producers[tap].name]
            index = [tensor.name for tensor in node.outputs].index(tap)
            is_fed = surgery.add_input(surgery.variable(f"{tap}/is_fed"), TensorProto.BOOL, [])
            fed = surgery.add_input(surgery.variable(f"{tap}/fed"), TensorProto.FLOAT, None)
            result, node.outputs[index] = node.outputs[index], surgery.variable(f"{tap}/computed")
            surgery.add("Where", is_fed, fed, node.outputs[index], output=result)
            self._inputs[tap] = is_fed.name, fed.name
        # On the CPU, since the caller holds a turn on the GPU.
        self._session = sessions.open_session(surgery.finish().path, fold=False)

    def run(self, inputs: Tensors, tapped: Tensors, count: int) -> Tensors:
        """From the first `count` taps. Nothing, if their values break it."""
        with suppress(Exception):
            for position, (tap, (is_fed, fed)) in enumerate(self._inputs.items()):
                values = tapped[tap] if position < count else np.zeros((), np.float32)
                inputs = inputs | {is_fed: np.array(position < count), fed: values}
            return sessions.run_session(self._session, inputs)
        return {}
