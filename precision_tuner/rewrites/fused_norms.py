"""Turn a layer norm that the exporter spelled out into one LayerNormalization node, and back.

That node keeps its statistics in fp32 while its input and output stay in half precision, which no pin can do.
"""

from dataclasses import dataclass, replace

import numpy as np
from onnx import NodeProto

from precision_tuner.formats.plan import Plan
from precision_tuner.graph.editor import Editor
from precision_tuner.graph.model import Model, attribute
from precision_tuner.graph.opset import raise_with_pins
from precision_tuner.graph.regions import is_square

_LAYER_NORM_OPSET = 17


@dataclass(frozen=True)
class DecomposedNorm:
    steps: list[NodeProto]  # in order; the last one gives the result
    input: str
    epsilon: float
    width: int
    scale: str | None
    bias: str | None

    @property
    def nodes(self) -> frozenset[str]:
        return frozenset(step.name for step in self.steps)

    @property
    def inner_tensors(self) -> list[str]:
        return [step.output[0] for step in self.steps[:-1]]


def decomposed_norms(model: Model) -> list[DecomposedNorm]:
    """Each norm over the last axis whose intermediate results nothing else reads."""
    found = (_match(model, node) for node in model.float_nodes.values() if node.op_type == "Div")
    return [norm for norm in found if norm is not None]


def fuse_norms(model: Model, plan: Plan) -> tuple[Model, Plan]:
    """The new node takes the name of the norm's last one, and is pinned if any of them is."""
    if not plan.fused:
        return model, plan
    model, plan = raise_with_pins(model, plan, _LAYER_NORM_OPSET, needed_by="Fusing norms")
    norms = {norm.steps[-1].name: norm for norm in decomposed_norms(model) if norm.nodes <= plan.fused}
    editor = Editor(model)
    for name, node in model.nodes.items():
        if (norm := norms.get(name)) is None:
            editor.keep(node)
            continue
        scale = norm.scale or editor.add_constant(f"{name}/scale", np.ones(norm.width, np.float32))
        bias = norm.bias or editor.add_constant(f"{name}/bias", np.zeros(norm.width, np.float32))
        editor.replace(node, "LayerNormalization", [norm.input, scale, bias], axis=-1, epsilon=norm.epsilon)
    pinned = {name for name, norm in norms.items() if not norm.nodes.isdisjoint(plan.pinned)}
    return editor.finish(), replace(plan, pinned=plan.pinned | pinned)


def _match(model: Model, division: NodeProto) -> DecomposedNorm | None:
    steps = [division]
    tensor = division.input[1]
    for ops in (["Sqrt"], ["Add"], ["ReduceMean"], ["Pow", "Mul"], ["Sub"], ["ReduceMean"]):
        while (step := model.producers.get(tensor)) and step.op_type == "Cast" and model.is_float(step.input[0]):
            steps.append(step)
            tensor = step.input[0]
        if step is None or step.op_type not in ops:
            return None
        steps.append(step)
        tensor = step.input[step.op_type == "Sub" or (step.op_type == "Add" and step.input[0] in model.constants)]
    mean, centring, square, variance, guard = [step for step in reversed(steps) if step.op_type != "Cast"][:5]
    source = mean.input[0]
    epsilons = [model.values(name) for name in guard.input if name in model.constants]
    if not (
        (centring.input[0], centring.output[0]) == (source, division.input[0])
        and is_square(model, square)
        and all(_averages_last_axis(model, node, source) for node in (mean, variance))
        and [(values.size, values.ndim <= 1) for values in epsilons] == [(1, True)]
    ):
        return None

    steps.reverse()
    width = (model.dims.get(source) or (None,))[-1]
    scale = _take_affine_step(model, steps, "Mul", width)
    width = width or (scale and model.constants[scale].dims[0]) or None
    bias = _take_affine_step(model, steps, "Add", width)
    norm = DecomposedNorm(steps, source, float(epsilons[0].item()), width or 0, scale, bias)
    is_closed = all(
        name not in model.outputs and all(reader.name in norm.nodes for reader in model.consumers(name))
        for name in norm.inner_tensors
    )
    return norm if width and is_closed else None


def _averages_last_axis(model: Model, node: NodeProto, source: str) -> bool:
    given_as_input = len(node.input) > 1 and node.input[1] in model.constants
    axes = model.values(node.input[1]).tolist() if given_as_input else attribute(node, "axes")
    return attribute(node, "keepdims", 1) == 1 and axes in ([-1], [len(model.dims.get(source, ())) - 1])


def _take_affine_step(model: Model, steps: list[NodeProto], op: str, width: int | None) -> str | None:
    """If only `op` with one constant per column reads the result so far, append it and return the constant."""
    result = steps[-1].output[0]
    readers = model.consumers(result)
    if len(readers) != 1 or readers[0].op_type != op or result in model.outputs:
        return None
    for name in model.constants.keys() & readers[0].input:
        dims = model.constants[name].dims
        if len(dims) == 1 and dims[0] > 1 and width in (None, dims[0]):
            steps.append(readers[0])
            return name
    return None
