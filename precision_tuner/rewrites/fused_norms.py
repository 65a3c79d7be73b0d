"""Turn a layer norm that the exporter decomposed into one LayerNormalization node.

That node keeps its statistics in fp32 while its input and output stay in half precision, which no pin can do.
"""

from dataclasses import dataclass

from onnx import NodeProto

from precision_tuner.formats.plan import Edit
from precision_tuner.graph.model import Model, attribute, per_model
from precision_tuner.graph.modules import patterns_in, select_in
from precision_tuner.graph.regions import is_square
from precision_tuner.graph.surgery import Surgery, become
from precision_tuner.rewrites.rewrite import Rewrite


@dataclass(frozen=True)
class DecomposedNorm:
    steps: list[NodeProto]  # in order: the first reads the input, and the last gives the result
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


@per_model
def decomposed_norms(model: Model) -> list[DecomposedNorm]:
    """Each norm over the last axis whose intermediate results nothing else reads."""
    found = (_match(model, node) for node in model.float_nodes.values() if node.op_type == "Div")
    return [norm for norm in found if norm is not None]


class FuseNorms(Rewrite):
    key = "fuse_norms"
    kind = "node of a decomposed layer norm"
    summary = "node(s) of decomposed norms fused into LayerNormalization"
    label = "norms fused"
    opset = 17
    is_automatic = True

    def find(self, model: Model) -> frozenset[str]:
        return frozenset(name for norm in decomposed_norms(model) for name in norm.nodes)

    def apply(self, surgery: Surgery, edits: dict[str, Edit], pinned: set[str]) -> None:
        """The new node takes the name of the norm's last one, and is pinned if any of them is."""
        for norm in decomposed_norms(surgery.model):
            if norm.nodes <= edits.keys():
                first, last = (surgery.nodes[norm.steps[index].name] for index in (0, -1))
                affine = [
                    surgery.sources[given] if given else surgery.constant(f"{last.name}/{role}", [neutral] * norm.width)
                    for role, given, neutral in (("scale", norm.scale, 1), ("bias", norm.bias, 0))
                ]
                become(last, "LayerNormalization", first.inputs[0], *affine, axis=-1, epsilon=norm.epsilon)
                pinned.update([last.name] if norm.nodes & pinned else [])

    def read(self, rule: list[str], model: Model) -> frozenset[Edit]:
        """Naming one node of a norm selects all of it."""
        named = select_in(model, rule, self.find(model), self.kind)
        return self.on(name for norm in decomposed_norms(model) if norm.nodes & named for name in norm.nodes)

    def write(self, edits: dict[str, Edit], model: Model) -> list[str]:
        return patterns_in(model, edits, model.float_nodes)


FUSE_NORMS = FuseNorms()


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
    norm = DecomposedNorm(steps, float(epsilons[0].item()), width or 0, scale, bias)
    is_closed = all(
        name not in model.outputs and all(reader.name in norm.nodes for reader in model.consumers(name))
        for name in norm.inner_tensors
    )
    is_in_one_graph = len({model.body_of.get(name) for name in norm.nodes}) == 1
    return norm if width and is_closed and is_in_one_graph else None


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
    if model.body_of.get(readers[0].name) != model.body_of.get(steps[-1].name):
        return None
    for name in model.constants.keys() & readers[0].input:
        dims = model.constants[name].dims
        if len(dims) == 1 and dims[0] > 1 and width in (None, dims[0]):
            steps.append(readers[0])
            return name
    return None
