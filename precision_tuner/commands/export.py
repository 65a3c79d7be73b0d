"""`tune export`: from a policy to a typed ONNX model, a trtexec command or ONNX Runtime options."""

import json
import shlex
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from precision_tuner.commands.inputs import policy_inputs
from precision_tuner.commands.outputs import require_free
from precision_tuner.commands.settings import require_values
from precision_tuner.exports.ort_tensorrt import provider_options
from precision_tuner.exports.trtexec import trtexec_options
from precision_tuner.formats.plan import Plan
from precision_tuner.formats.policy import Evidence
from precision_tuner.graph.model import Model, subgraphs
from precision_tuner.graph.save import needs_weight_file, save_model, weights_path
from precision_tuner.lowering.operators import left_in_fp32
from precision_tuner.lowering.typed import typed_graph
from precision_tuner.policies.paths import relative_to_policy
from precision_tuner.policies.stored import StoredPolicy
from precision_tuner.system.destinations import UNSEALED, Destination, is_sealed, seal
from precision_tuner.system.errors import InputError
from precision_tuner.system.files import staged, working_folder

_EVIDENCE_KEY = "precision_tuner.evidence"
_SUFFIXES = {"onnx": ".typed.onnx", "trtexec": ".trtexec.sh", "ort-tensorrt": ".ort-tensorrt.json"}
_TRT_VERSIONS = (8, 10, 11)
_SEAL_KEY = "precision_tuner.seal"


@dataclass(frozen=True)
class ExportResult:
    path: Path
    standing: str  # whether the policy's evidence covers this export
    uses_tf32: bool  # a builder setting, which ONNX cannot hold
    graph: Path  # `path` itself, or the model that it refers to
    text: str | None = None  # the command or the options


def export(
    policy: str | Path,
    output: str | Path | None = None,
    *,
    format: str = "onnx",
    trt_version: int | None = None,
    force: bool = False,
) -> ExportResult:
    """Write a policy as a typed `onnx` graph, or as a graph with a `trtexec` script or `ort-tensorrt` options."""
    require_values(output=output)
    if format not in _SUFFIXES:
        raise InputError(f"--format: expected onnx, trtexec or ort-tensorrt, not {format!r}.")
    if trt_version is not None and (format != "trtexec" or trt_version not in _TRT_VERSIONS):
        raise InputError("--trt-version takes 8, 10 or 11, and goes with `--format trtexec`.")
    with working_folder() as folder:
        stored = StoredPolicy.open(policy, folder)
        path = Path(output or stored.beside(_SUFFIXES[format]))
        graph_path = path if format == "onnx" else path.with_name(f"{path.name}.typed.onnx")
        stored.require_same_model()
        plan, text = stored.plan, None
        if format == "onnx":
            graph, standing = typed_graph(stored.model, plan), _standing(stored.evidence, plan)
        elif format == "trtexec":
            graph, standing, text = _trtexec(stored, plan, graph_path.name, trt_version)
        else:
            graph, standing, text = _ort_tensorrt(stored, graph_path.name)
        owner = relative_to_policy(stored.path, path)
        require_free(
            _destinations(stored, graph, path, graph_path, owner),
            policy_inputs(stored, None, stored.path, stored.measured_engine),
            force=force,
        )
        save_model(graph, graph_path, {_EVIDENCE_KEY: standing, _SEAL_KEY: UNSEALED}, partial(seal, owner=owner))
        if text is not None:
            with staged(path) as stand_in:
                stand_in.write_bytes(text.encode())
                stand_in.chmod(0o755 if format == "trtexec" else 0o644)
                seal(stand_in, owner)
                text = stand_in.read_bytes().decode()
    return ExportResult(path, standing, plan.uses_tf32, graph_path, text)


def _destinations(stored: StoredPolicy, graph_model: Model, path: Path, graph: Path, owner: str) -> list[Destination]:
    what = f"an unedited export of {stored.path.name}"
    files = [
        Destination.recognised("-o", file, partial(is_sealed, owner=owner), what)
        for file in dict.fromkeys([path, graph])
    ]
    weights = Destination.recognised(
        "-o", weights_path(graph), lambda _: graph.is_file() and is_sealed(graph, owner), what
    )
    return [*files, *([weights] if needs_weight_file(graph_model) else [])]


def _trtexec(stored: StoredPolicy, plan: Plan, graph_name: str, version: int | None) -> tuple[Model, str, str]:
    """TensorRT 10 takes either lowering, and gets the one that was measured."""
    evidence = stored.evidence
    measured = (evidence.versions or {}).get("tensorrt", "").partition(".")[0]
    version = version or next((major for major in _TRT_VERSIONS if str(major) == measured), _TRT_VERSIONS[-1])
    weak = version == 8 or (version == 10 and evidence.lowering == "builder-constraints")
    graph, options = trtexec_options(
        stored.model, _for_weak_typing(stored) if weak else plan, stored.dynamic_profile, version, weak=weak
    )
    standing = "unverified: check the engine that trtexec builds with `tune verify --engine`"
    words = [f"--onnx={graph_name}", f"--saveEngine={stored.beside('.engine').name}", *options]
    command = " \\\n  ".join(["trtexec", *map(shlex.quote, words), '"$@"'])
    heading = f"#!/bin/sh\n# For TensorRT {version}. {_EVIDENCE_KEY}: {standing}\n# {UNSEALED}"
    return graph, standing, f'{heading}\ncd -- "$(dirname -- "$0")" || exit\nexec {command}\n'


def _ort_tensorrt(stored: StoredPolicy, graph_name: str) -> tuple[Model, str, str]:
    graph, options = provider_options(stored.model, _for_weak_typing(stored), stored.dynamic_profile)
    standing = "unverified: ONNX Runtime builds an engine of its own, which was not measured"
    settings = {_EVIDENCE_KEY: standing, _SEAL_KEY: UNSEALED, "model": graph_name, "provider_options": options}
    return graph, standing, json.dumps(settings, indent=2) + "\n"


def _for_weak_typing(stored: StoredPolicy) -> Plan:
    """Such a builder would run in half precision the bodies that were measured in fp32."""
    model, plan = stored.model, stored.plan
    if stored.evidence.lowering == "builder-constraints" or not plan.is_half:
        return plan
    return replace(
        plan, pinned=plan.pinned | {name for name in left_in_fp32(model, plan) if subgraphs(model.nodes[name])}
    )


def _standing(evidence: Evidence, plan: Plan) -> str:
    if evidence.plan is None:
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
