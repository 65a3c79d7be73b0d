"""The typed graph as an ONNX file."""

from precision_tuner.exports.target import Export
from precision_tuner.formats.plan import Plan
from precision_tuner.formats.policy import Evidence
from precision_tuner.lowering.typed import typed_graph
from precision_tuner.policies.stored import StoredPolicy


def typed_onnx(stored: StoredPolicy, graph_name: str, version: int | None) -> Export:
    return Export(typed_graph(stored.model, stored.plan), _standing(stored.evidence, stored.plan))


def _standing(evidence: Evidence, plan: Plan) -> str:
    if evidence.plan is None:
        return "unverified: the policy records no measurement"
    if evidence.plan != plan.fingerprint():
        return "unverified: the policy's rules were edited after they were measured"
    if evidence.status != "verified":
        return f"unverified: the policy is a draft ({evidence.status})"
    if evidence.lowering != "typed-graph":
        return "unverified: the policy was measured with builder constraints, and a typed graph may round differently"
    caveat = "" if evidence.backend == "tensorrt" else ", but not with TensorRT"
    return f"verified with {evidence.backend} on {evidence.gpu}{caveat}"
