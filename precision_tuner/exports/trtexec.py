"""A graph, and the trtexec options that build a plan from it."""

import re
from dataclasses import replace

from onnx import NodeProto

from precision_tuner.formats.plan import Plan
from precision_tuner.graph.editor import Editor
from precision_tuner.graph.model import COMPARISON_OPS, MOVEMENT_OPS, RESHAPING_OPS, Model
from precision_tuner.lowering.constrained import constrained_graph
from precision_tuner.lowering.int8 import is_quantized
from precision_tuner.lowering.layers import LayerLinks, layer_constraints
from precision_tuner.lowering.typed import typed_graph
from precision_tuner.samples.shapes import Profile, shape_list
from precision_tuner.system.errors import InputError

_BROADCASTING_OPS = COMPARISON_OPS | {"Add", "Div", "MatMul", "Max", "Min", "Mul", "Pow", "Sub", "Where"}
# The parser does all their arithmetic in one layer with the node's name. No option can name the layers of others.
_ONE_LAYER_OPS = _BROADCASTING_OPS | (MOVEMENT_OPS - {"Trilu"}) | {
    "Abs", "Cast", "Ceil", "Conv", "Cos", "Erf", "Exp", "Floor", "LeakyRelu", "Log", "Neg", "Reciprocal", "ReduceMax",
    "ReduceMean", "ReduceMin", "ReduceSum", "Relu", "Round", "Sigmoid", "Sin", "Softmax", "Softplus", "Softsign",
    "Sqrt", "Tanh",
}  # fmt: skip
_UNSPEAKABLE = re.compile(r"[,*'\x00-\x1f]")  # separators, wildcards and quotes to trtexec
_LONGEST_ARGUMENT = 2**17 - 1  # on Linux
_OTHER_ROUTES = "Use `tune build`, or `--trt-version 11` for a typed graph."


def trtexec_options(model: Model, plan: Plan, profile: Profile, version: int, *, weak: bool) -> tuple[Model, list[str]]:
    if plan.uses_bf16 and version == 8:
        raise InputError("TensorRT 8.6 has no bf16. Pass `--trt-version 10` or 11, or tune again without bf16.")
    if weak:
        graph, options = _with_constraints(model, plan)
    else:
        graph, options = typed_graph(model, plan), ["--stronglyTyped"] * (version == 10)
    options += ["--noTF32"] * (not plan.uses_tf32)
    options += [
        f"--{part}Shapes={shape_list(shapes, quote=True)}"
        for part, shapes in profile.as_trtexec_takes_it().items()
        if shapes
    ]
    return graph, options


def _with_constraints(model: Model, plan: Plan) -> tuple[Model, list[str]]:
    graph, plan = _addressable(*constrained_graph(model, plan))
    options = [f"--{half}" for half in ("fp16", "bf16") if plan.default == half or (half == "bf16" and plan.in_bf16)]
    options += ["--int8"] * is_quantized(graph)
    if not plan.is_half:
        return graph, options
    kernels = {name for node in graph.nodes.values() if node.op_type == "Conv" for name in node.input[1:]}  # no layers
    constants = [name for name in graph.constants if graph.is_float(name) and name not in kernels]
    layers = [LayerLinks(name, "CONSTANT", (), (name,)) for name in constants]
    layers += [
        LayerLinks(name, _kind(node), (*node.input,), (*node.output,)) for name, node in graph.float_nodes.items()
    ]
    precisions, types = [], []
    for index, constraint in sorted(layer_constraints(layers, graph, plan, insist=False).items()):
        layer, node = layers[index], graph.nodes.get(layers[index].name) if layers[index].kind != "CONSTANT" else None
        if node is not None and not _is_one_layer(node):
            raise InputError(
                f"trtexec cannot pin node {node.name!r}: TensorRT builds a {node.op_type} from layers that have no"
                f" predictable names. {_OTHER_ROUTES}"
            )
        if not layer.inputs or any(map(graph.is_float, layer.inputs)):
            precisions.append(f"{layer.name}:{constraint.precision}")
        if constraint.binds_outputs and all(map(graph.is_float, layer.outputs)):
            types.append(f"{layer.name}:{'+'.join([constraint.precision] * len(layer.outputs))}")
    lists = [
        f"--{flag}={','.join(specs)}"
        for flag, specs in (("layerPrecisions", precisions), ("layerOutputTypes", types))
        if specs
    ]
    if any(len(option.encode()) > _LONGEST_ARGUMENT for option in lists):
        raise InputError(f"The pins do not fit on a command line. {_OTHER_ROUTES}")
    return graph, [*options, "--precisionConstraints=obey", *lists] if lists else options


def _is_one_layer(node: NodeProto) -> bool:
    return node.op_type in _ONE_LAYER_OPS and (node.op_type not in ("Max", "Min") or len(node.input) == 2)


def _kind(node: NodeProto) -> str:
    is_shuffle = node.op_type in RESHAPING_OPS - {"Identity"} or node.op_type == "Transpose"
    return "SHUFFLE" if is_shuffle else "CONVOLUTION" if node.op_type == "Conv" else node.op_type


def _addressable(model: Model, plan: Plan) -> tuple[Model, Plan]:
    """Give the nodes with a type of their own names that trtexec can take, and constants of their own.

    Those have the rank of the other operand, since the layer that would broadcast them has no name.
    """
    editor, renamed = Editor(model), {}
    for name, original in model.nodes.items():
        node = editor.keep(original)
        if name not in plan.pinned | plan.in_bf16 or name not in model.float_nodes:
            continue
        if _UNSPEAKABLE.search(name) or name in model.constants:
            node.name = editor.names.fresh(_UNSPEAKABLE.sub("_", name))
        renamed[name] = node.name
        rank = max(len(model.dims.get(tensor, ())) for tensor in node.input) if node.op_type in _BROADCASTING_OPS else 0
        for index, tensor in enumerate(original.input):
            if tensor in model.constants and model.is_float(tensor):
                values = model.values(tensor)
                missing = 0 if node.op_type == "MatMul" and values.ndim < 2 else max(0, rank - values.ndim)
                node.input[index] = editor.add_constant(
                    f"{node.name}/{index}", values.reshape((1,) * missing + values.shape)
                )
    pinned, in_bf16 = (
        frozenset(renamed[name] for name in part if name in renamed) for part in (plan.pinned, plan.in_bf16)
    )
    return editor.finish(), replace(plan, pinned=pinned, in_bf16=in_bf16)
