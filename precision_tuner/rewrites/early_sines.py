"""Take a sine or cosine where its angle is computed, before the angle is moved about.

A rotary embedding multiplies positions by frequencies, transposes and repeats the result, and only then takes its sine.
Pins on those moves send a whole fused region back to fp32, and TF32 would round the product. The sine can do without.
"""

from dataclasses import dataclass, field

import onnx_graphsurgeon as gs

from precision_tuner.formats.plan import Edit
from precision_tuner.graph.model import RESHAPING_OPS, Model
from precision_tuner.graph.surgery import Surgery, become
from precision_tuner.rewrites.rewrite import Rewrite

_MOVES = RESHAPING_OPS | {"Expand", "Slice", "Tile", "Transpose"}  # of their first input


class EarlySines(Rewrite):
    key = "early_sines"
    kind = "Sin or Cos of a moved angle"
    summary = "sine(s) taken before their angles are moved"

    def find(self, model: Model) -> list[str]:
        """Those whose angle is moved first and varies with the inputs. Others are evaluated beforehand."""
        return [
            name
            for name, node in model.float_nodes.items()
            if node.op_type in ("Cos", "Sin") and not model.is_result(node.output[0])
            if (source := model.producers.get(_before_casts(model, node.input[0])))
            if source.op_type in _MOVES or source.op_type == "Concat"
            if any(not model.inputs.keys().isdisjoint(one.input) for one in model.upstream(node.input, lambda _: True))
        ]

    def apply(self, surgery: Surgery, edits: dict[str, Edit], pinned: set[str]) -> None:
        """The sine is pinned, and the moves after it are not."""
        tensors, sines = surgery.tensors(), [surgery.nodes[name] for name in sorted(edits)]
        results = [_Sine(surgery, sine.op, tensors, pinned).of(sine.inputs[0]) for sine in sines]
        for sine, result in zip(sines, results, strict=True):  # only now, since one may feed another
            become(sine, "Identity", result)
            pinned.discard(sine.name)


EARLY_SINES = EarlySines()


def _before_casts(model: Model, tensor: str) -> str:
    while (node := model.producers.get(tensor)) and node.op_type == "Cast" and model.is_float(node.input[0]):
        tensor = node.input[0]
    return tensor


@dataclass
class _Sine:
    surgery: Surgery
    op: str
    tensors: dict[str, gs.Tensor]
    pinned: set[str]
    _made: dict[str, gs.Tensor] = field(default_factory=dict)

    def of(self, angle: gs.Tensor) -> gs.Tensor:
        angle = self._uncast(angle)
        if angle.name not in self._made:
            self._made[angle.name] = self._make(angle, angle.inputs[0]) if angle.inputs else self._pin(self.op, angle)
        return self._made[angle.name]

    def _make(self, angle: gs.Tensor, source: gs.Node) -> gs.Tensor:
        add = self.surgery.add
        if source.op == "Concat":
            return add("Concat", *map(self.of, source.inputs), **source.attrs)
        if source.op in _MOVES:
            return add(source.op, self.of(source.inputs[0]), *source.inputs[1:], **source.attrs)
        if not self._is_outer_product(source):
            return self._pin(self.op, angle)
        column, row = map(self._uncast, source.inputs)
        if not column.inputs or column.inputs[0].op != "Expand":
            return self._pin(self.op, self._pin("Mul", column, row))
        column, shape = column.inputs[0].inputs
        return add("Expand", self._pin(self.op, self._pin("Mul", column, row)), shape)  # broadcasts commute

    def _is_outer_product(self, node: gs.Node) -> bool:
        """A column times a row, which is a broadcast Mul."""
        if node.op != "MatMul":
            return False
        column, row = (self.surgery.model.dims.get(tensor.name) for tensor in node.inputs)
        return row is not None and row[-2:-1] == (1,) and (column is None or len(column) > 1)

    def _uncast(self, tensor: gs.Tensor) -> gs.Tensor:
        return self.tensors[_before_casts(self.surgery.model, tensor.name)]

    def _pin(self, op: str, *inputs: gs.Tensor) -> gs.Tensor:
        result = self.surgery.add(op, *inputs)
        self.pinned.add(result.inputs[0].name)
        return result
