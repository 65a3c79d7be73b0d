"""Lower a plan to a typed graph, or to an fp32 graph that rounds wherever the typed one would."""

from contextlib import suppress
from typing import Any

import ml_dtypes
import numpy as np
from onnx import NodeProto, TensorProto

from precision_tuner.errors import InputError
from precision_tuner.graph.editor import Editor
from precision_tuner.graph.model import MOVEMENT_OPS, PRODUCT_OPS, SHAPE_OPS, Array, Model
from precision_tuner.graph.operators import ELEMENT_TYPES, Slots, half_slots
from precision_tuner.graph.opset import raise_for_bf16
from precision_tuner.graph.rewrite import rewritten
from precision_tuner.plan import Plan, Precision

_NUMPY_TYPES: dict[str, Any] = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16}
_TF32_DROPPED_BITS = 13


def typed_graph(model: Model, plan: Plan) -> Model:
    """Weights and nodes in their planned types, with Casts between. Inputs and outputs keep their types."""
    return _Retyper(*raise_for_bf16(*rewritten(model, plan))).run()


def emulated_graph(model: Model, plan: Plan) -> Model:
    """Every node computes in fp32, and its inputs and results are rounded to the planned type."""
    return _Emulator(*raise_for_bf16(*rewritten(model, plan))).run()


def nodes_without_half(model: Model, precision: Precision) -> frozenset[str]:
    """The nodes that stay in fp32 even unpinned."""
    with suppress(InputError):  # the build reports an opset that cannot be raised
        model, _ = raise_for_bf16(model, Plan(precision))
    return frozenset(name for name, node in model.float_nodes.items() if half_slots(model, node, precision) == Slots())


def narrowed(values: Array, dtype: Any) -> Array:
    """Finite values stay finite, as when TensorRT converts weights."""
    limit = float(ml_dtypes.finfo(dtype).max)
    return np.where(np.isinf(values), values, np.clip(values, -limit, limit)).astype(dtype)


class _Retyper:
    """A tensor's own name always means its fp32 form, so outputs and the bodies of If and Loop need no change."""

    def __init__(self, model: Model, plan: Plan) -> None:
        self.model = model
        self.plan = plan
        self.editor = Editor(model)
        self.half_type = ELEMENT_TYPES.get(plan.default, TensorProto.FLOAT)
        self._half_forms: dict[str, str] = {}
        self._made_in_half: set[str] = set()

    def run(self) -> Model:
        for node in self.model.nodes.values():
            slots = half_slots(self.model, node, self.plan.precision_of(node.name))
            inputs = [self._input(node, index, slots) for index in range(len(node.input))]
            copy = self.editor.keep(node)
            copy.input[:] = inputs
            for index in sorted(slots.outputs):
                tensor = node.output[index]
                copy.output[index] = self.editor.names.fresh(f"{tensor}__{self.plan.default}")
                self._half_forms[tensor] = self._finish_half_output(copy, copy.output[index])
                self._made_in_half.add(tensor)
                self._widen(self._half_forms[tensor], tensor)  # dropped again if nothing reads it
        return self.editor.finish()

    def _input(self, node: NodeProto, index: int, slots: Slots) -> str:
        tensor = node.input[index]
        takes_any_type = node.op_type == "Cast" or node.op_type in SHAPE_OPS
        if index not in slots.inputs and not (takes_any_type and tensor in self._made_in_half):
            return tensor
        if tensor not in self._half_forms:
            self._half_forms[tensor] = (self._narrow_constant if tensor in self.model.constants else self._narrow)(
                tensor
            )
        return self._half_forms[tensor]

    def _narrow(self, tensor: str) -> str:
        return self.editor.add("Cast", [tensor], to=self.half_type)

    def _narrow_constant(self, constant: str) -> str:
        values = narrowed(self.model.values(constant), _NUMPY_TYPES[self.plan.default])
        return self.editor.add_constant(f"{constant}__{self.plan.default}", self._stored(values))

    def _stored(self, values: Array) -> Array:
        return values

    def _finish_half_output(self, node: NodeProto, output: str) -> str:
        if node.op_type == "Cast":
            next(entry for entry in node.attribute if entry.name == "to").i = self.half_type
        return output

    def _widen(self, half_form: str, tensor: str) -> None:
        self.editor.add("Cast", [half_form], tensor, to=TensorProto.FLOAT)


class _Emulator(_Retyper):
    """A tensor's half form is an fp32 tensor of rounded values."""

    def _input(self, node: NodeProto, index: int, slots: Slots) -> str:
        tensor = super()._input(node, index, slots)
        is_factor = node.op_type in PRODUCT_OPS and index < 2 and self.model.is_float(tensor)
        return self._round_to_tf32(tensor) if self.plan.uses_tf32 and is_factor and not slots.inputs else tensor

    def _round_to_tf32(self, tensor: str) -> str:
        """Veltkamp's splitting keeps the leading bits of a float by arithmetic alone."""
        splitter = self.editor.add_constant("tf32_splitter", np.array(2**_TF32_DROPPED_BITS + 1, np.float32))
        scaled = self.editor.add("Mul", [tensor, splitter])
        return self.editor.add("Sub", [scaled, self.editor.add("Sub", [scaled, tensor])])

    def _narrow(self, tensor: str) -> str:
        return self.editor.add("Cast", [super()._narrow(tensor)], to=TensorProto.FLOAT)

    def _stored(self, values: Array) -> Array:
        return values.astype(np.float32)

    def _finish_half_output(self, node: NodeProto, output: str) -> str:
        return output if node.op_type in MOVEMENT_OPS else self._narrow(output)

    def _widen(self, half_form: str, tensor: str) -> None:
        self.editor.add("Identity", [half_form], tensor)
