"""`tune export`: from a policy to a typed ONNX model, a trtexec command or ONNX Runtime options."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from precision_tuner.commands.inputs import policy_inputs
from precision_tuner.commands.outputs import require_free
from precision_tuner.commands.settings import require_values
from precision_tuner.exports.table import TARGETS
from precision_tuner.exports.target import EVIDENCE_KEY, SEAL_KEY
from precision_tuner.graph.dimensions import with_dimensions_apart
from precision_tuner.graph.model import Model
from precision_tuner.graph.save import needs_weight_file, save_model, weights_path
from precision_tuner.policies.paths import relative_to_policy
from precision_tuner.policies.stored import StoredPolicy
from precision_tuner.system.destinations import UNSEALED, Destination, is_sealed, seal
from precision_tuner.system.errors import InputError
from precision_tuner.system.files import staged, working_folder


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
    if (target := TARGETS.get(format)) is None:
        raise InputError(f"--format: expected one of {', '.join(TARGETS)}, not {format!r}.")
    if trt_version not in (None, *target.versions):
        raise InputError("--trt-version takes 8, 10 or 11, and goes with `--format trtexec`.")
    with working_folder() as folder:
        stored = StoredPolicy.open(policy, folder)
        path = Path(output or stored.beside(target.suffix))
        graph_path = path if target.suffix.endswith(".onnx") else path.with_name(f"{path.name}.typed.onnx")
        stored.require_same_model()
        made = target.make(stored, graph_path.name, trt_version)
        graph = with_dimensions_apart(made.graph, stored.stated_profile.unequal)
        standing, text = made.standing, made.text
        owner = relative_to_policy(stored.path, path)
        inputs = policy_inputs(stored, None, stored.path, stored.measured_engine)
        require_free(_destinations(stored, graph, path, graph_path, owner), inputs, force=force)
        save_model(graph, graph_path, {EVIDENCE_KEY: standing, SEAL_KEY: UNSEALED}, partial(seal, owner=owner))
        if text is not None:
            with staged(path) as stand_in:
                stand_in.write_bytes(text.encode())
                stand_in.chmod(target.mode)
                seal(stand_in, owner)
                text = stand_in.read_bytes().decode()
    return ExportResult(path, standing, stored.plan.uses_tf32, graph_path, text)


def _destinations(stored: StoredPolicy, graph_model: Model, path: Path, graph: Path, owner: str) -> list[Destination]:
    what = f"an unedited export of {stored.path.name}"
    ours: dict[Path, Callable[[Path], bool]] = dict.fromkeys([path, graph], partial(is_sealed, owner=owner))
    if needs_weight_file(graph_model):
        ours[weights_path(graph)] = lambda _: graph.is_file() and is_sealed(graph, owner)
    return [Destination.recognised("-o", file, is_ours, what) for file, is_ours in ours.items()]
