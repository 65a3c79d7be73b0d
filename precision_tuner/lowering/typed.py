"""Lower a plan to a typed graph, or to an fp32 graph that rounds wherever the typed one would."""

from contextlib import suppress
from typing import Any

import ml_dtypes
import numpy as np
from onnx import NodeProto, TensorProto

from precision_tuner.formats.plan import Plan, Precision
from precision_tuner.graph.editor import Editor
from precision_tuner.graph.model import MOVEMENT_OPS, PRODUCT_OPS, SHAPE_OPS, Array, Model, subgraphs, with_inner_nodes
from precision_tuner.graph.opset import raise_with_pins
from precision_tuner.lowering.int8 import HALF_SCALE_OPSET, is_quantized, quantize
from precision_tuner.lowering.operators import ELEMENT_TYPES, Slots, half_on_request, half_slots, left_in_fp32
from precision_tuner.rewrites.table import rewritten
from precision_tuner.system.errors import InputError

_NUMPY_TYPES: dict[str, Any] = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16}
_TF32_DROPPED_BITS = 13


def typed_graph(model: Model, plan: Plan) -> Model:
    """Weights and nodes in their planned types, with Casts between. Inputs and outputs keep their types."""
    lowered, plan = raise_for_half(*rewritten(model, plan))
    if plan.in_int8 and plan.is_half:
        lowered, plan = raise_with_pins(lowered, plan, HALF_SCALE_OPSET, needed_by="INT8")
    return quantize(_Retyper(Editor(lowered), plan).run(), model, plan)


def emulated_graph(model: Model, plan: Plan) -> Model:
    """Every node computes in fp32, and its inputs and results are rounded to the planned type."""
    lowered, lowered_plan = raise_for_half(*rewritten(model, plan))
    return quantize(_Emulator(Editor(lowered), lowered_plan).run(), model, plan)


def cast_and_back(editor: Editor, tensor: str, element_type: int) -> str:
    return editor.add("Cast", [editor.add("Cast", [tensor], to=element_type)], to=TensorProto.FLOAT)


def nodes_without_half(model: Model, precision: Precision) -> frozenset[str]:
    """The nodes that stay in fp32 even unpinned."""
    with suppress(InputError):  # the build reports an opset that cannot be raised
        model, _ = raise_for_half(model, Plan(precision, also_half=half_on_request(model)))
    return frozenset(name for name, node in model.float_nodes.items() if not takes_half(model, node, precision))


def takes_half(model: Model, node: NodeProto, precision: Precision) -> bool:
    return any(half_slots(model, one, precision) != Slots() for one in with_inner_nodes(node))


def round_bodies(editor: Editor, node: NodeProto, plan: Plan) -> None:
    """Emulate the plan's default precision inside an If, Loop or Scan that `editor` holds."""
    _Emulator(editor, plan).retype_bodies(node, plan.default)


def round_to_tf32(editor: Editor, tensor: str) -> str:
    """Veltkamp's splitting keeps the leading bits of a float by arithmetic alone."""
    splitter = editor.add_constant("tf32_splitter", np.array(2**_TF32_DROPPED_BITS + 1, np.float32))
    scaled = editor.add("Mul", [tensor, splitter])
    return editor.add("Sub", [scaled, editor.add("Sub", [scaled, tensor])])


def narrowed(values: Array, dtype: Any) -> Array:
    """Finite values stay finite, as when TensorRT converts weights."""
    limit = float(ml_dtypes.finfo(dtype).max)
    if -limit <= values.min(initial=0) and values.max(initial=0) <= limit:
        return values.astype(dtype)
    return np.where(np.isinf(values), values, np.clip(values, -limit, limit)).astype(dtype)


class _Retyper:
    """A tensor's own name always means its fp32 form, so the outputs of the graph and of bodies keep their types."""

    def __init__(self, editor: Editor, plan: Plan) -> None:
        self.model = editor.model
        self.plan = plan
        self.editor = editor
        self._half_forms: dict[tuple[str, Precision], str] = {}
        self._made_in: dict[str, Precision] = {}

    def run(self) -> Model:
        in_half = self.model.float_nodes.keys() - left_in_fp32(self.model, self.plan)
        for name, node in self.model.nodes.items():
            self._add(node, self.plan.precision_of(name) if name in in_half else "fp32")
        return self.editor.finish()

    def retype_bodies(self, node: NodeProto, precision: Precision) -> None:
        for body in subgraphs(node):
            outer = dict(self._half_forms)
            with self.editor.inside(body):
                for inner in body.node:
                    self._add(inner, precision)
            constants = {key: form for key, form in self._half_forms.items() if key[0] in self.model.constants}
            self._half_forms = outer | constants

    def _add(self, node: NodeProto, precision: Precision) -> None:
        slots = half_slots(self.model, node, precision)
        inputs = [self._input(node, index, slots, precision) for index in range(len(node.input))]
        copy = self.editor.keep(node)
        copy.input[:] = inputs
        self.retype_bodies(copy, precision)
        if self._would_lose_fp32_weights(node):
            self._keep_fp32_weights(copy)
        for index in sorted(slots.outputs):
            tensor = node.output[index]
            copy.output[index] = self.editor.names.fresh(f"{tensor}__{precision}")
            half_form = self._finish_half_output(copy, copy.output[index], precision)
            self._half_forms[tensor, precision], self._made_in[tensor] = half_form, precision
            self._widen(half_form, tensor)  # dropped again if nothing reads it

    def _input(self, node: NodeProto, index: int, slots: Slots, precision: Precision) -> str:
        tensor = node.input[index]
        if tensor in self._made_in and (node.op_type == "Cast" or node.op_type in SHAPE_OPS):
            return self._half_forms[tensor, self._made_in[tensor]]  # these take any type
        if index not in slots.inputs:
            return tensor
        if (tensor, precision) not in self._half_forms:
            narrow = self._narrow_constant if tensor in self.model.constants else self._narrow
            self._half_forms[tensor, precision] = narrow(tensor, precision)
        return self._half_forms[tensor, precision]

    def _would_lose_fp32_weights(self, node: NodeProto) -> bool:
        """TensorRT compiles a lone fp32 product between Casts with half-precision weights, even ones that overflow."""
        return (
            node.name in self.plan.pinned
            and node.op_type in PRODUCT_OPS
            and any(name in self.model.constants for name in node.input[:2])
            and any(name in self._made_in for name in node.input[:2])
            and any(
                self.plan.precision_of(reader.name) != "fp32" or reader.op_type in ("Identity", "Mul")
                for reader in self.model.consumers(node.output[0])
            )
        )

    def _keep_fp32_weights(self, product: NodeProto) -> None:
        """An Add before the Cast prevents that, where an Identity or a Mul does not."""
        result, product.output[0] = product.output[0], self.editor.names.fresh(f"{product.output[0]}__fp32")
        zero = self.editor.add_constant(f"{product.name}/zero", np.array(0, np.float32))
        self.editor.add("Add", [product.output[0], zero], result)

    def _narrow(self, tensor: str, precision: Precision) -> str:
        return self.editor.add("Cast", [tensor], to=ELEMENT_TYPES[precision])

    def _narrow_constant(self, constant: str, precision: Precision) -> str:
        return self.editor.convert_constant(
            constant, f"{constant}__{precision}", lambda values: self._stored(narrowed(values, _NUMPY_TYPES[precision]))
        )

    def _stored(self, values: Array) -> Array:
        return values

    def _finish_half_output(self, node: NodeProto, output: str, precision: Precision) -> str:
        if node.op_type == "Cast":
            next(entry for entry in node.attribute if entry.name == "to").i = ELEMENT_TYPES[precision]
        return output

    def _widen(self, half_form: str, tensor: str) -> None:
        self.editor.add("Cast", [half_form], tensor, to=TensorProto.FLOAT)


class _Emulator(_Retyper):
    """A tensor's half form is an fp32 tensor of rounded values."""

    def _input(self, node: NodeProto, index: int, slots: Slots, precision: Precision) -> str:
        tensor = super()._input(node, index, slots, precision)
        is_factor = node.op_type in PRODUCT_OPS and index < 2 and self.model.is_float(tensor)
        in_tf32 = self.plan.uses_tf32 and is_factor and not slots.inputs and node.name not in self.plan.in_int8
        return round_to_tf32(self.editor, tensor) if in_tf32 else tensor

    def _narrow(self, tensor: str, precision: Precision) -> str:
        return cast_and_back(self.editor, tensor, ELEMENT_TYPES[precision])

    def _stored(self, values: Array) -> Array:
        return values.astype(np.float32)

    def _finish_half_output(self, node: NodeProto, output: str, precision: Precision) -> str:
        return output if node.op_type in MOVEMENT_OPS else self._narrow(output, precision)

    def _widen(self, half_form: str, tensor: str) -> None:
        self.editor.add("Identity", [half_form], tensor)


_BF16_OPSET = 17  # all of a transformer's operators

_BF16_CONV_OPSET = 22


def raise_for_half(model: Model, plan: Plan) -> tuple[Model, Plan]:
    """To where the model's operators take the plan's types."""
    if plan.default == "fp16" and plan.also_half and is_quantized(model):
        with suppress(InputError):  # its Q/DQ nodes then stay in fp32
            model, plan = raise_with_pins(model, plan, HALF_SCALE_OPSET, needed_by="Q/DQ in fp16")
    if not plan.uses_bf16:
        return model, plan
    has_conv = any(
        node.op_type == "Conv" and (plan.default == "bf16" or name in plan.in_bf16)
        for name, node in model.nodes.items()
    )
    return raise_with_pins(model, plan, _BF16_CONV_OPSET if has_conv else _BF16_OPSET, needed_by="bf16")
