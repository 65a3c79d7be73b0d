"""`tune export`: from a policy to a typed ONNX model."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from precision_tuner.errors import InputError
from precision_tuner.files import require_writable
from precision_tuner.graph.load import load_model
from precision_tuner.graph.retype import typed_graph
from precision_tuner.graph.save import save_model
from precision_tuner.graph.source import fetch, resolve_source
from precision_tuner.plan import Plan
from precision_tuner.policy import Evidence, read_policy

_EVIDENCE_KEY = "precision_tuner.evidence"


@dataclass(frozen=True)
class ExportResult:
    path: Path
    standing: str  # whether the policy's evidence covers this graph
    uses_tf32: bool  # a builder setting, which ONNX cannot hold


def export(policy: str | Path, output: str | Path | None = None, *, force: bool = False) -> ExportResult:
    """Write the policy's model with its types and Casts in the graph, for a strongly typed build or ONNX Runtime."""
    if not isinstance(policy, str | os.PathLike):
        raise InputError(f"Give export the path of a policy file, not a {type(policy).__name__}.")
    policy_path = Path(policy)
    if policy_path.suffix.lower() == ".onnx":
        raise InputError(f"{policy_path} is a model. Run `tune` on it first, and export the policy that it writes.")
    document = read_policy(policy_path)
    path = Path(output or policy_path.with_name(f"{policy_path.stem.removesuffix('.policy')}.typed.onnx"))
    require_writable(path)
    source = fetch(resolve_source(document.model.path, policy_path.parent), f"Correct `model.path` in {policy_path}.")
    with tempfile.TemporaryDirectory(prefix="precision-tuner-") as folder:
        model, files = load_model(source, Path(folder))
        if path.exists() and any(path.samefile(own) for own in (source, policy_path, *files.weight_files)):
            raise InputError(f"{path} is one of the export's own inputs. Choose another file with -o.")
        if path.exists() and not force and not _is_an_export(path):
            raise InputError(f"{path} exists and is not an earlier export. Choose another -o, or pass --force.")
        if (files.sha256, files.weights_sha256) != (document.model.sha256, document.model.weights_sha256):
            raise InputError(f"{source} has changed since {policy_path} was made. Tune it again, or restore the model.")
        plan = document.precision.resolve(model)
        standing = _standing(document.evidence, plan)
        save_model(typed_graph(model, plan), path, {_EVIDENCE_KEY: standing})
    return ExportResult(path, standing, plan.uses_tf32)


def _is_an_export(path: Path) -> bool:
    try:
        proto = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        return False
    return path.stat().st_size == 0 or any(entry.key == _EVIDENCE_KEY for entry in proto.metadata_props)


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
