"""A graph, and the options that build a plan from it in ONNX Runtime's TensorRT provider."""

import json
from pathlib import Path

from precision_tuner.exports.target import EVIDENCE_KEY, SEAL_KEY, Export, graph_beside
from precision_tuner.formats.plan import Plan
from precision_tuner.graph.model import Model
from precision_tuner.lowering.constrained import constrained_graph
from precision_tuner.lowering.free_layers import also_half_hint, own_precisions
from precision_tuner.lowering.quantization import is_quantized
from precision_tuner.policies.stored import StoredPolicy
from precision_tuner.samples.shapes import Profile, shape_lists
from precision_tuner.system.destinations import UNSEALED
from precision_tuner.system.errors import InputError

_OTHER_ROUTES = "Use `--format ort-engine`, which gives it the measured engine, or `tune build`."


def provider_settings(stored: StoredPolicy, path: Path, version: int | None) -> Export:
    graph, options = provider_options(stored.model, stored.plan, stored.dynamic_profile)
    if workspace := stored.evidence.workspace_bytes:
        options["trt_max_workspace_size"] = str(workspace)
    standing = "unverified: ONNX Runtime builds an engine of its own, which was not measured"
    settings = {
        EVIDENCE_KEY: standing,
        SEAL_KEY: UNSEALED,
        "model": graph_beside(path).name,
        "provider_options": options,
    }
    advice = "Pass these provider_options to the TensorrtExecutionProvider."
    return Export(standing, advice, {graph_beside(path): graph}, {path: json.dumps(settings, indent=2) + "\n"})


def provider_options(model: Model, plan: Plan, profile: Profile) -> tuple[Model, dict[str, str]]:
    graph, plan = constrained_graph(model, plan)
    if own_type := own_precisions(graph, plan):
        raise InputError(
            f"ONNX Runtime's TensorRT provider has no per-layer precision, and this policy sets it for {len(own_type)}"
            f" node(s). {_OTHER_ROUTES}{also_half_hint(graph, plan, own_type)}"
        )
    if not plan.uses_tf32:
        raise InputError(f"ONNX Runtime's TensorRT provider cannot turn TF32 off, as this policy does. {_OTHER_ROUTES}")
    options = {f"trt_{plan.default}_enable": "True"} if plan.is_half else {}
    if is_quantized(graph):
        options["trt_int8_enable"] = "True"
    if unfit := [name for name in profile.opt if ":" in name]:
        raise InputError(f"The provider's shape options cannot name the input {unfit[0]!r}. {_OTHER_ROUTES}")
    options |= {f"trt_profile_{part}_shapes": shapes for part, shapes in shape_lists(profile).items()}
    return graph, options
