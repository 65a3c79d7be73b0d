"""A graph, and the trtexec options that build a plan from it."""

import re
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

from precision_tuner.exports.target import EVIDENCE_KEY, Export, graph_beside
from precision_tuner.formats.plan import Plan
from precision_tuner.formats.precisions import HALF_PRECISIONS
from precision_tuner.graph.flat import flat
from precision_tuner.graph.model import Model
from precision_tuner.graph.regions import Regions
from precision_tuner.graph.surgery import Surgery
from precision_tuner.lowering.constrained import constrained_graph
from precision_tuner.lowering.free_layers import (
    HALF_LAYERS,
    also_half_hint,
    can_insist_on_half,
    is_one_layer,
    own_precisions,
)
from precision_tuner.lowering.layers import LayerLinks, layer_constraints
from precision_tuner.lowering.quantization import is_quantized
from precision_tuner.lowering.typed import typed_graph
from precision_tuner.policies.stored import StoredPolicy
from precision_tuner.samples.shapes import Profile, shape_lists
from precision_tuner.system.destinations import UNSEALED
from precision_tuner.system.errors import InputError

_BROADCASTING_OPS = HALF_LAYERS["ELEMENTWISE"] | {"MatMul", "Where"}
TRT_VERSIONS = (8, 10, 11)
_UNSPEAKABLE = re.compile(r"[,*'\x00-\x1f]")  # separators, wildcards and quotes to trtexec
_LONGEST_ARGUMENT = 2**17 - 1  # on Linux
_OTHER_ROUTES = "Use `tune build`, or `--trt-version 11` for a typed graph."


def trtexec_version(stored: StoredPolicy, asked: int | None) -> int:
    measured = (stored.evidence.versions or {}).get("tensorrt", "").partition(".")[0]
    return asked or next((major for major in TRT_VERSIONS if str(major) == measured), TRT_VERSIONS[-1])


def trtexec_script(stored: StoredPolicy, path: Path, version: int | None) -> Export:
    return script_for(stored, path, stored.beside(".engine").name, version)


def script_for(stored: StoredPolicy, path: Path, engine: str, version: int | None) -> Export:
    """`engine` is relative to the script. TensorRT 10 takes either lowering, and gets the one that was measured."""
    version = trtexec_version(stored, version)
    weak = version == 8 or (version == 10 and stored.evidence.lowering == "builder-constraints")
    graph, options = trtexec_options(stored.model, stored.plan, stored.dynamic_profile, version, weak=weak)
    if workspace := stored.evidence.workspace_bytes:
        options.append(f"--memPoolSize=workspace:{workspace / 2**20:.6f}")  # in MiB
    standing = "unverified: check the engine that trtexec builds with `tune verify --engine`"
    words = [f"--onnx={graph_beside(path).name}", f"--saveEngine={engine}", *options]
    command = " \\\n  ".join(["trtexec", *map(shlex.quote, words), '"$@"'])
    heading = f"#!/bin/sh\n# For TensorRT {version}. {EVIDENCE_KEY}: {standing}\n# {UNSEALED}"
    steps = ['cd -- "$(dirname -- "$0")" || exit', *(f"mkdir -p {folder}" for folder in Path(engine).parts[:-1])]
    script = "\n".join([heading, *steps, f"exec {command}", ""])
    return Export(
        standing, f"Run it where TensorRT {version} is installed.", {graph_beside(path): graph}, {path: script}
    )


def trtexec_options(model: Model, plan: Plan, profile: Profile, version: int, *, weak: bool) -> tuple[Model, list[str]]:
    if plan.uses_bf16 and version == 8:
        raise InputError("TensorRT 8.6 has no bf16. Pass `--trt-version 10` or 11, or tune again without bf16.")
    if weak:
        graph, options = _with_constraints(*constrained_graph(model, plan))
    else:
        graph, options = typed_graph(model, plan), ["--stronglyTyped"] * (version == 10)
    options += ["--noTF32"] * (not plan.uses_tf32)
    options += [f"--{part}Shapes={shapes}" for part, shapes in shape_lists(profile, quote=True).items()]
    return graph, options


def _with_constraints(model: Model, plan: Plan) -> tuple[Model, list[str]]:
    flags = [f"--{half}" for half in HALF_PRECISIONS if plan.default == half or (half == "bf16" and plan.in_bf16)]
    flags += ["--int8"] * is_quantized(model)
    if not (insist := can_insist_on_half(model, plan)) and not own_precisions(model, plan):
        return model, flags
    for short_names in (False, True):
        graph, lists = _layer_lists(*_addressable(flat(model), plan, short_names), insist=insist)
        if all(len(option.encode()) <= _LONGEST_ARGUMENT for option in lists):
            return graph.main, [*flags, "--precisionConstraints=obey", *lists]
    raise InputError(f"The layers' precisions do not fit on a command line. {_OTHER_ROUTES}")


def _layer_lists(graph: Model, plan: Plan, *, insist: bool) -> tuple[Model, list[str]]:
    """The builder's constraints, for the layers that the parser names after a node or a constant."""
    kernels = {name for node in graph.nodes.values() if node.op_type == "Conv" for name in node.input[1:]}  # no layers
    constants = [name for name in graph.constants if graph.is_float(name) and name not in kernels]
    layers = [LayerLinks(name, "CONSTANT", (), (name,)) for name in constants]
    layers += [LayerLinks.of(node) for node in graph.float_nodes.values()]
    constraints = layer_constraints(layers, graph, plan, insist=insist)
    may_be_shapes, precisions, types = Regions(graph).index_arithmetic, [], []
    for layer, constraint in ((layers[index], constraints[index]) for index in sorted(constraints)):
        if constraint.precision == plan.default and layer.name in may_be_shapes:
            continue
        if constraint.precision != plan.default and layer.inputs and not is_one_layer(node := graph.nodes[layer.name]):
            raise InputError(
                f"trtexec cannot pin node {node.name!r}: TensorRT builds a {node.op_type} from layers that have no"
                f" predictable names. {_OTHER_ROUTES}{also_half_hint(graph, plan, [layer.name])}"
            )
        if not layer.inputs or any(map(graph.is_float, layer.inputs)):
            precisions.append(f"{layer.name}:{constraint.precision}")
        if constraint.binds_outputs and all(map(graph.is_float, layer.outputs)):
            types.append(f"{layer.name}:{constraint.precision}")
    lists = {"layerPrecisions": precisions, "layerOutputTypes": types}
    return graph, [f"--{flag}={','.join(specs)}" for flag, specs in lists.items() if specs]


def _addressable(model: Model, plan: Plan, short_names: bool) -> tuple[Model, Plan]:
    """Give the nodes names that trtexec can take, and those with a type of their own constants of their own.

    Those have the rank of the other operand, since the layer that would broadcast them has no name.
    """
    surgery, own = Surgery(model), own_precisions(model, plan)
    for name in model.float_nodes:
        node = surgery.nodes[name]
        if short_names or _UNSPEAKABLE.search(name) or name in model.constants:
            node.name = surgery.names.fresh("n" if short_names else _UNSPEAKABLE.sub("_", name))
        rank = max(len(model.dims.get(one.name, ())) for one in node.inputs) if node.op in _BROADCASTING_OPS else 0
        for index, tensor in enumerate(node.inputs if name in own else ()):
            if tensor.name in model.constants and model.is_float(tensor.name):
                values = surgery.values(tensor)
                missing = 0 if node.op == "MatMul" and values.ndim < 2 else max(0, rank - values.ndim)
                node.inputs[index] = surgery.constant(f"{node.name}/{index}", values[(None,) * missing])
    parts: dict[str, Any] = {
        part: frozenset(surgery.nodes[name].name for name in getattr(plan, part) & model.nodes.keys())
        for part in ("pinned", "in_bf16", "quantized", "also_half")
    }
    return flat(surgery.finish()), replace(plan, **parts)
