"""A diagnosis that is safe to share for a private model.

It is built from numbers and from words of this program's and ONNX's own. No text of the user's or of a library's passes
through it, since an error message may quote a name.
"""

import json
import platform
from collections import Counter
from pathlib import Path
from typing import Any

import onnx
from onnx import NodeProto

from precision_tuner.accuracy.cases import Reference
from precision_tuner.accuracy.checks import Check, worst
from precision_tuner.backends.protocol import Environment
from precision_tuner.diagnosis.cause import Cause, figures
from precision_tuner.graph import sessions
from precision_tuner.graph.flat import flat
from precision_tuner.graph.model import Model, all_nodes
from precision_tuner.system.destinations import Destination, json_keys
from precision_tuner.system.files import staged
from precision_tuner.system.version import __version__
from precision_tuner.trials.trial import Trial

MARK = "precision_tuner_report"


def shareable_destination(path: Path) -> Destination:
    return Destination.recognised("--share", path, lambda file: MARK in json_keys(file), "an earlier report", ".json")


def write_shareable(
    path: Path, model: Model, reference: Reference, environment: Environment, trials: list[Trial], causes: list[Cause]
) -> None:
    """Nodes, inputs, outputs and cases go by their positions."""
    cases = [case.name for case in reference.cases]
    versions = {"precision-tuner": __version__, "python": platform.python_version(), "onnx": onnx.__version__}
    operators = Counter(map(_operator, all_nodes(model.proto)))
    report = {
        MARK: 1,
        "versions": versions | {"onnxruntime": sessions.VERSION} | environment.versions,
        "gpu": environment.gpu,
        "lowering": environment.lowering,
        "model": {
            "opset": model.opset,
            "weight_bytes": model.weight_bytes,
            "operators": dict(operators.most_common()),
            "inputs": [
                {"type": spec.dtype.name} | {part: shapes[name] for part, shapes in reference.profile.parts().items()}
                for name, spec in model.inputs.items()
            ],
        },
        "cases": [
            {"role": case.role, "shapes": [array.shape for array in case.inputs.values()]} for case in reference.cases
        ],
        "results": {trial.plan.default: None if trial.failure else _results(trial, model, cases) for trial in trials},
        "findings": [
            {
                "cause": cause.cause,
                "node": _nodes(model, [cause.node])[0] if cause.node else None,
                "case": cases.index(cause.sample) if cause.sample else None,
                "figures": cause.figures,
                "subgraph": _nodes(model, list(cause.subgraph)),
            }
            for cause in causes
        ],
    }
    with staged(path) as stand_in:
        stand_in.write_text(json.dumps(report, indent=1) + "\n")


def _results(trial: Trial, model: Model, cases: list[str]) -> list[dict[str, Any]]:
    checks = [worst(trial.checks[case]) for case in cases]
    return [
        {"output": model.outputs.index(check.output), "rule": _rule(check), **figures(error_to_limit=check.ratio)}
        for check in checks
    ]


def _operator(node: NodeProto) -> str:
    """A plugin's name may be private too."""
    return node.op_type if onnx.defs.has(node.op_type) else "(custom)"


def _nodes(model: Model, names: list[str]) -> list[dict[str, Any]]:
    model = flat(model)
    positions = {name: position for position, name in enumerate(model.nodes)}

    def operand(tensor: str) -> dict[str, Any]:
        if tensor in model.constants:
            return {"from": "weights", "shape": list(model.constants[tensor].dims)}
        source = positions.get(model.producers[tensor].name, "body") if tensor in model.producers else "input"
        return {"from": source, "shape": model.dims.get(tensor)}

    def described(name: str) -> dict[str, Any]:
        inputs = list(map(operand, filter(None, model.nodes[name].input)))
        return {"position": positions[name], "operator": _operator(model.nodes[name]), "inputs": inputs}

    return list(map(described, names))


def _rule(check: Check) -> str:
    """Without the name that a user gave a score."""
    return check.rule if check.rule.isidentifier() else "function"
