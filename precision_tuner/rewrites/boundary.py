"""Change what an engine takes and gives: fp16 in place of fp32, and no output that nobody reads."""

from abc import abstractmethod
from copy import deepcopy

from onnx import GraphProto, TensorProto

from precision_tuner.formats.plan import Edit
from precision_tuner.graph.extract import prune
from precision_tuner.graph.model import Model
from precision_tuner.graph.names import name_nodes
from precision_tuner.graph.surgery import Surgery
from precision_tuner.graph.widen import cast_at_boundary
from precision_tuner.rewrites.rewrite import Rewrite


class BoundaryRewrite(Rewrite):
    """Only the user asks for one, and then every candidate has it."""

    speed = "same"

    def apply(self, surgery: Surgery, edits: dict[str, Edit], pinned: set[str]) -> None:
        """Nothing changes inside the graph."""

    @abstractmethod
    def change(self, model: Model, targets: frozenset[str]) -> Model: ...


class DropOutputs(BoundaryRewrite):
    key = "drop_outputs"
    kind = "output"
    summary = "ignored output(s) left out of the engine"

    def find(self, model: Model) -> list[str]:
        return model.main.outputs

    def change(self, model: Model, targets: frozenset[str]) -> Model:
        graph = (proto := deepcopy(model.proto)).graph
        kept = GraphProto(output=[value for value in graph.output if value.name not in targets])
        del graph.output[:]
        graph.MergeFrom(kept)
        prune(graph)
        return Model(proto, model.files)


class HalfIO(BoundaryRewrite):
    key = "half_io"
    kind = "fp32 input or output"
    summary = "input(s) and output(s) in fp16"

    def find(self, model: Model) -> list[str]:
        inputs, outputs = model.main.inputs, model.main.outputs
        return [name for name in [*inputs, *outputs] if model.is_float(name) and (name in inputs) != (name in outputs)]

    def change(self, model: Model, targets: frozenset[str]) -> Model:
        graph = (proto := deepcopy(model.proto)).graph
        changed = [value for value in [*graph.input, *graph.output] if value.name in targets]
        for value in changed:
            value.type.tensor_type.elem_type = TensorProto.FLOAT16
        cast_at_boundary(proto, [value.name for value in changed])
        name_nodes(proto)
        return Model(proto, model.files)


DROP_OUTPUTS, HALF_IO = DropOutputs(), HalfIO()
