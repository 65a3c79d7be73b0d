"""Take a sine or cosine where its angle is computed, before the angle is moved about.

A rotary embedding multiplies positions by frequencies, transposes and repeats the result, and only then takes its sine.
Pins on those moves send a whole fused region back to fp32, and TF32 would round the product. The sine can do without.
"""

from dataclasses import replace

from onnx import NodeProto

from precision_tuner.formats.plan import Plan
from precision_tuner.graph.editor import Editor
from precision_tuner.graph.model import RESHAPING_OPS, Model

_MOVES = RESHAPING_OPS | {"Expand", "Slice", "Tile", "Transpose"}  # of their first input


def late_sines(model: Model) -> frozenset[str]:
    """The Sin and Cos nodes whose angle is moved first and varies with the inputs. Others are evaluated beforehand."""
    return frozenset(
        name
        for name, node in model.float_nodes.items()
        if node.op_type in ("Cos", "Sin") and node.output[0] not in model.outputs
        if (source := model.producers.get(_before_casts(model, node.input[0])))
        if source.op_type in _MOVES or source.op_type == "Concat"
        if any(not model.inputs.keys().isdisjoint(step.input) for step in model.upstream(node.input, lambda _: True))
    )


def take_sines_early(model: Model, plan: Plan) -> tuple[Model, Plan]:
    """The sine is pinned, and the moves after it are not."""
    if not plan.early_sines:
        return model, plan
    editor, pinned = Editor(model), set(plan.pinned - plan.early_sines)
    for name, node in model.nodes.items():
        if name in plan.early_sines:
            editor.replace(node, "Identity", [_EarlySine(editor, node.op_type, pinned).of(node.input[0])])
        else:
            editor.keep(node)
    return editor.finish(), replace(plan, pinned=frozenset(pinned))


def _before_casts(model: Model, tensor: str) -> str:
    while (node := model.producers.get(tensor)) and node.op_type == "Cast" and model.is_float(node.input[0]):
        tensor = node.input[0]
    return tensor


class _EarlySine:
    def __init__(self, editor: Editor, op: str, pinned: set[str]) -> None:
        self._editor, self._model, self._op, self._pinned = editor, editor.model, op, pinned
        self._made: dict[str, str] = {}

    def of(self, angle: str) -> str:
        angle = _before_casts(self._model, angle)
        if angle not in self._made:
            self._made[angle] = self._make(angle, self._model.producers.get(angle))
        return self._made[angle]

    def _make(self, angle: str, source: NodeProto | None) -> str:
        if source is not None and source.op_type == "Concat":
            return self._moved(source, list(map(self.of, source.input)))
        if source is not None and source.op_type in _MOVES:
            return self._moved(source, [self.of(source.input[0]), *source.input[1:]])
        if source is not None and self._is_outer_product(source):
            first, second = (_before_casts(self._model, name) for name in source.input)
            expansion = self._model.producers.get(first)
            if expansion is None or expansion.op_type != "Expand":
                return self._in_fp32(self._op, self._in_fp32("Mul", first, second))
            sine = self._in_fp32(self._op, self._in_fp32("Mul", expansion.input[0], second))
            return self._moved(expansion, [sine, expansion.input[1]])  # broadcasts commute
        return self._in_fp32(self._op, angle)

    def _is_outer_product(self, node: NodeProto) -> bool:
        """A column times a row, which is a broadcast Mul."""
        if node.op_type != "MatMul":
            return False
        column, row = (self._model.dims.get(name) for name in node.input)
        return row is not None and row[-2:-1] == (1,) and (column is None or len(column) > 1)

    def _moved(self, move: NodeProto, inputs: list[str]) -> str:
        copy = self._editor.keep(move)
        copy.name = self._editor.names.fresh(f"{move.name}/{self._op}")
        copy.input[:], copy.output[:] = inputs, [self._editor.names.fresh(f"{copy.name}_output")]
        return copy.output[0]

    def _in_fp32(self, op: str, *inputs: str) -> str:
        result = self._editor.add(op, inputs)
        self._pinned.add(self._editor.last_node.name)
        return result
