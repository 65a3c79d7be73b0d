"""Replace huge mask fill values, such as -3.4e38, with one that half precision can add."""

from collections.abc import Iterable

import numpy as np
import onnx

from precision_tuner.formats.plan import MASK_FILL, Edit
from precision_tuner.formats.policy import MaskRule
from precision_tuner.graph.model import Model, attribute
from precision_tuner.graph.modules import select_in
from precision_tuner.graph.surgery import Surgery
from precision_tuner.rewrites.rewrite import Rewrite


class SafeMasks(Rewrite):
    """An edit's amount is the new fill."""

    key = "masks"
    kind = "mask tensor"
    summary = "attention-mask constant(s) set to {edit.amount:g}"
    speed = "same"

    def find(self, model: Model) -> list[str]:
        filled = [node.output[0] for node in model.nodes.values() if node.op_type == "ConstantOfShape"]
        return [name for name in [*model.inputs, *model.constants, *filled] if model.is_float(name)]

    def apply(self, surgery: Surgery, edits: dict[str, Edit], pinned: set[str]) -> None:
        model = surgery.model
        for name, fill in sorted((name, edit.amount) for name, edit in edits.items()):
            if name in model.constants:
                surgery.set_values(surgery.sources[name], np.asarray(model.values(name).clip(fill, -fill), np.float32))
            elif name in model.inputs:
                readers = [node for node in surgery.sources[name].outputs if node.name in surgery.nodes]
                bounded = surgery.add("Max", surgery.sources[name], surgery.constant(f"{name}/fill", fill))
                for node in readers:
                    node.inputs = [bounded if tensor.name == name else tensor for tensor in node.inputs]
            elif name in model.producers and (value := attribute(model.producers[name], "value")) is not None:
                values = np.asarray(onnx.numpy_helper.to_array(value).clip(fill, -fill), np.float32)
                surgery.nodes[model.producers[name].name].attrs["value"] = onnx.numpy_helper.from_array(values)

    def on(self, targets: Iterable[str], amount: float = MASK_FILL, why: str | None = None) -> frozenset[Edit]:
        return super().on(targets, amount, why)

    def read(self, rule: MaskRule, model: Model) -> frozenset[Edit]:
        return self.on(select_in(model, rule.tensors, self.find(model), self.kind), rule.fill)

    def write(self, edits: dict[str, Edit], model: Model) -> MaskRule:
        why = "mask values too large for half precision; the fp32 outputs are the same with this fill"
        return MaskRule(fill=edits[min(edits)].amount, tensors=super().write(edits, model), why=why)


SAFE_MASKS = SafeMasks()
