"""Take a pinned sine or cosine where its angle is computed, before the angle is moved about.

A rotary embedding multiplies positions by frequencies, transposes and repeats the result, and only then takes its sine.
Pins on those moves send a whole fused region back to fp32, and TF32 would round the product. The sine can do without.
"""

from dataclasses import replace

from onnx import NodeProto

from precision_tuner.graph.editor import Editor
from precision_tuner.graph.model import RESHAPING_OPS, Model
from precision_tuner.plan import Plan

_MOVES = RESHAPING_OPS | {"Expand", "Slice", "Tile", "Transpose"}  # of their first input


def take_sines_early(model: Model, plan: Plan) -> tuple[Model, Plan]:
    sines = {name for name in plan.pinned & model.nodes.keys() if _can_go_early(model, model.nodes[name], plan)}
    if not sines:
        return model, plan
    editor, pinned = Editor(model), set(plan.pinned)
    for name, node in model.nodes.items():
        if name in sines:
            editor.replace(node, "Identity", [_EarlySine(editor, node.op_type, pinned).of(node.input[0])])
            pinned.remove(name)
        else:
            editor.keep(node)
    return editor.finish(), replace(plan, pinned=frozenset(pinned))


def _can_go_early(model: Model, node: NodeProto, plan: Plan) -> bool:
    """The moves will round the sine, so either they or its readers must round already."""
    if node.op_type not in ("Cos", "Sin") or (source := model.producers.get(node.input[0])) is None:
        return False
    stays_fp32 = node.output[0] in model.outputs or any(
        one.name in plan.pinned for one in model.consumers(node.output[0])
    )
    return source.op_type in _MOVES | {"Cast", "Concat", "MatMul"} and not (stays_fp32 and source.name in plan.pinned)


class _EarlySine:
    def __init__(self, editor: Editor, op: str, pinned: set[str]) -> None:
        self._editor, self._model, self._op, self._pinned = editor, editor.model, op, pinned
        self._made: dict[str, str] = {}

    def of(self, angle: str) -> str:
        angle = self._before_casts(angle)
        if angle not in self._made:
            self._made[angle] = self._make(angle, self._model.producers.get(angle))
        return self._made[angle]

    def _make(self, angle: str, source: NodeProto | None) -> str:
        if source is not None and source.op_type == "Concat":
            return self._moved(source, list(map(self.of, source.input)))
        if source is not None and source.op_type in _MOVES:
            return self._moved(source, [self.of(source.input[0]), *source.input[1:]])
        if source is not None and self._is_outer_product(source):
            first, second = map(self._before_casts, source.input)
            expansion = self._model.producers.get(first)
            if expansion is None or expansion.op_type != "Expand":
                return self._in_fp32(self._op, self._in_fp32("Mul", first, second))
            sine = self._in_fp32(self._op, self._in_fp32("Mul", expansion.input[0], second))
            return self._moved(expansion, [sine, expansion.input[1]])  # broadcasts commute
        return self._in_fp32(self._op, angle)

    def _is_outer_product(self, node: NodeProto) -> bool:
        """A column times a row, which is a broadcast Mul."""
        if node.op_type != "MatMul" or node.name not in self._pinned:
            return False
        column, row = (self._model.dims.get(name) for name in node.input)
        return row is not None and row[-2:-1] == (1,) and (column is None or len(column) > 1)

    def _before_casts(self, tensor: str) -> str:
        model = self._model
        while (node := model.producers.get(tensor)) and node.op_type == "Cast" and model.is_float(node.input[0]):
            tensor = node.input[0]
        return tensor

    def _moved(self, move: NodeProto, inputs: list[str]) -> str:
        copy = self._editor.keep(move)
        copy.name = self._editor.names.fresh(f"{move.name}/{self._op}")
        copy.input[:], copy.output[:] = inputs, [self._editor.names.fresh(f"{copy.name}_output")]
        return copy.output[0]

    def _in_fp32(self, op: str, *inputs: str) -> str:
        result = self._editor.add(op, inputs)
        self._pinned.add(self._editor.last_node.name)
        return result
