"""`tune export`: from a policy to a typed ONNX model."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from precision_tuner.errors import InputError
from precision_tuner.files import require_writable
from precision_tuner.graph.load import load_model
from precision_tuner.graph.retype import typed_graph
from precision_tuner.graph.save import save_model
from precision_tuner.graph.source import fetch, resolve_source
from precision_tuner.plan import Plan
from precision_tuner.policy import Evidence, read_policy


@dataclass(frozen=True)
class ExportResult:
    path: Path
    standing: str  # whether the policy's evidence covers this graph
    uses_tf32: bool  # a builder setting, which ONNX cannot hold


def export(policy: str | Path, output: str | Path | None = None) -> ExportResult:
    """Write the policy's model with its types and Casts in the graph, for a strongly typed build or ONNX Runtime."""
    policy_path = Path(policy)
    document = read_policy(policy_path)
    path = Path(output or policy_path.with_name(f"{policy_path.stem.removesuffix('.policy')}.typed.onnx"))
    require_writable(path)
    source = fetch(resolve_source(document.model.path, policy_path.parent))
    with tempfile.TemporaryDirectory(prefix="precision-tuner-") as folder:
        model, files = load_model(source, Path(folder))
        if path.exists() and any(path.samefile(own) for own in (source, policy_path, *files.weight_files)):
            raise InputError(f"{path} is one of the export's own inputs. Choose another file with -o.")
        if (files.sha256, files.weights_sha256) != (document.model.sha256, document.model.weights_sha256):
            raise InputError(f"{source} has changed since {policy_path} was made. Tune it again, or restore the model.")
        plan = document.precision.resolve(model)
        standing = _standing(document.evidence, plan)
        save_model(typed_graph(model, plan), path, {"precision_tuner.evidence": standing})
    return ExportResult(path, standing, plan.uses_tf32)


def _standing(evidence: Evidence | None, plan: Plan) -> str:
    if evidence is None or evidence.plan is None:
        return "unverified: the policy records no measurement"
    if evidence.plan != plan.fingerprint():
        return "unverified: the policy's rules were edited after they were measured"
    if evidence.status != "verified":
        return f"unverified: the policy is a draft ({evidence.status})"
    if evidence.lowering != "typed-graph":
        return (
            "unverified: the policy was measured through builder constraints, and a typed graph may round differently"
        )
    caveat = "" if evidence.backend == "tensorrt" else ", but not with TensorRT"
    return f"verified with {evidence.backend} on {evidence.gpu}{caveat}"
