"""The typed graph as an ONNX file."""

from pathlib import Path

from precision_tuner.exports.measured import why_unverified
from precision_tuner.exports.target import Export
from precision_tuner.lowering.typed import typed_graph
from precision_tuner.policies.stored import StoredPolicy


def typed_onnx(stored: StoredPolicy, path: Path, version: int | None) -> Export:
    tf32 = "on" if stored.plan.uses_tf32 else "off (trtexec --noTF32; use_tf32=0 in ONNX Runtime)"
    advice = (
        f"Build it strongly typed (TensorRT 11, or --stronglyTyped on 10), with TF32 {tf32}. ONNX Runtime's TensorRT"
        " provider may ignore its types, so give that one `--format ort-engine`."
    )
    return Export(_standing(stored), advice, {path: typed_graph(stored.model, stored.plan)})


def _standing(stored: StoredPolicy) -> str:
    evidence = stored.evidence
    if reason := why_unverified(stored):
        return f"unverified: {reason}"
    if evidence.lowering != "typed-graph":
        return "unverified: the policy was measured with builder constraints, and a typed graph may round differently"
    caveat = "" if evidence.backend == "tensorrt" else ", but not with TensorRT"
    return f"verified with {evidence.backend} on {evidence.gpu}{caveat}"
