"""Choose, from the user's samples, the magnitude that each activation maps to 127."""

from collections.abc import Collection, Iterable

import numpy as np

from precision_tuner.accuracy.cases import Case
from precision_tuner.accuracy.fp32 import Fp32Runner
from precision_tuner.graph.editor import Editor
from precision_tuner.graph.model import Array, Model
from precision_tuner.graph.opset import PER_CHANNEL_OPSET, raise_opset
from precision_tuner.lowering.int8 import INT8_MAX
from precision_tuner.system.errors import InputError

_VALUES_PER_TENSOR = 2**18  # over all samples
_CLIPS_TRIED = np.geomspace(1 / 16, 1, 25)


def calibrate(model: Model, tensors: Collection[str], cases: list[Case]) -> dict[str, float]:
    """The range with the least squared error, to four digits. A tensor that is always zero or not finite has none."""
    try:
        model = raise_opset(model, PER_CHANNEL_OPSET, needed_by="INT8")
    except InputError:
        return {}
    probed, probes = _thinned(model, tensors, max(1, _VALUES_PER_TENSOR // len(cases)))
    runner = Fp32Runner(probed)
    results = [runner.run(case.inputs) for case in cases]
    ranges = {}
    for tensor, probe in probes.items():
        magnitudes = np.abs(np.concatenate([result[probe] for result in results]))
        if magnitudes.any() and np.isfinite(magnitudes).all():
            ranges[tensor] = float(f"{_least_error_range(magnitudes[magnitudes > 0]):.4g}")
    return ranges


def _least_error_range(magnitudes: Array) -> float:
    def error(limit: float) -> float:
        step = limit / INT8_MAX
        return float(np.square(np.minimum(np.round(magnitudes / step), INT8_MAX) * step - magnitudes).sum())

    return min((float(magnitudes.max() * share) for share in _CLIPS_TRIED), key=error)


def _thinned(model: Model, tensors: Iterable[str], count: int) -> tuple[Model, dict[str, str]]:
    """The model with an output for each tensor that holds about `count` of its values, evenly spaced."""
    editor = Editor(model)
    for node in model.nodes.values():
        editor.keep(node)
    flat, zero, one, two, twice_count = (
        editor.add_constant("thinning", np.array([value], np.int64)) for value in (-1, 0, 1, 2, 2 * count)
    )
    probes = {}
    for tensor in tensors:
        values = editor.add("Reshape", [tensor, flat])
        size = editor.add("Shape", [values])
        # An even step would keep to a few columns of a tensor whose width is a power of two.
        step = editor.add("Add", [editor.add("Mul", [editor.add("Div", [size, twice_count]), two]), one])
        probes[tensor] = editor.add("Slice", [values, zero, size, zero, step])
        editor.expose(probes[tensor])
    return editor.finish(), probes
