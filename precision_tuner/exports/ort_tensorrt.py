"""A graph, and the options that build a plan from it in ONNX Runtime's TensorRT provider."""

from precision_tuner.formats.plan import Plan
from precision_tuner.graph.model import Model
from precision_tuner.lowering.constrained import constrained_graph
from precision_tuner.lowering.int8 import is_quantized
from precision_tuner.samples.shapes import Profile, shape_list
from precision_tuner.system.errors import InputError

_OTHER_ROUTES = (
    "Use `tune build` for an engine, `--format trtexec`, or `--format onnx` for ONNX Runtime's CUDA provider."
)


def provider_options(model: Model, plan: Plan, profile: Profile) -> tuple[Model, dict[str, str]]:
    graph, plan = constrained_graph(model, plan)
    if plan.is_half and (own_type := (plan.pinned | plan.in_bf16) & graph.float_nodes.keys()):
        raise InputError(
            f"ONNX Runtime's TensorRT provider has no per-layer precision, and this policy sets it for {len(own_type)}"
            f" node(s). {_OTHER_ROUTES}"
        )
    if not plan.uses_tf32:
        raise InputError(f"ONNX Runtime's TensorRT provider cannot turn TF32 off, as this policy does. {_OTHER_ROUTES}")
    options = {f"trt_{plan.default}_enable": "True"} if plan.is_half else {}
    if is_quantized(graph):
        options["trt_int8_enable"] = "True"
    options |= {
        f"trt_profile_{part}_shapes": shape_list(shapes)
        for part, shapes in profile.as_trtexec_takes_it().items()
        if shapes
    }
    return graph, options
