"""`tune export`: from a policy to the files that another tool needs."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from precision_tuner.commands.inputs import policy_inputs
from precision_tuner.commands.outputs import require_free
from precision_tuner.commands.settings import require_values
from precision_tuner.exports.table import TARGETS
from precision_tuner.exports.target import EVIDENCE_KEY, SEAL_KEY, Export
from precision_tuner.graph.dimensions import with_dimensions_apart
from precision_tuner.graph.save import needs_weight_file, save_model, weights_path
from precision_tuner.policies.paths import relative_to_policy
from precision_tuner.policies.stored import StoredPolicy
from precision_tuner.system.destinations import UNSEALED, Destination, is_sealed, seal
from precision_tuner.system.errors import InputError
from precision_tuner.system.files import sha256, staged, working_folder


@dataclass(frozen=True)
class ExportResult:
    path: Path
    standing: str  # whether the policy's evidence covers this export
    uses_tf32: bool  # a builder setting, which ONNX cannot hold
    graph: Path | None  # `path` itself, or the model that it refers to
    text: str | None  # the command, the options or the configuration
    written: list[Path]
    advice: str  # on how to use it


def export(
    policy: str | Path,
    output: str | Path | None = None,
    *,
    format: str = "onnx",
    trt_version: int | None = None,
    force: bool = False,
) -> ExportResult:
    """Write a policy in one of the formats `onnx`, `trtexec`, `triton`, `ort-engine` and `ort-tensorrt`."""
    require_values(output=output)
    if (target := TARGETS.get(format)) is None:
        raise InputError(f"--format: expected one of {', '.join(TARGETS)}, not {format!r}.")
    if trt_version not in (None, *target.versions):
        raise InputError("--trt-version takes 8, 10 or 11, and goes with `--format trtexec` or `triton`.")
    with working_folder() as folder:
        stored = StoredPolicy.open(policy, folder)
        path = Path(output or stored.beside(target.suffix))
        stored.require_same_model()
        made = target.make(stored, path, trt_version)
        owner = relative_to_policy(stored.path, path)
        destinations = [replace(one, makes_folders=target.is_folder) for one in _destinations(stored, made, owner)]
        require_free(destinations, policy_inputs(stored, None, stored.path, stored.measured_engine), force=force)
        written = [one.path for one in destinations if one.path not in made.obsolete]
        for file in written if target.is_folder else ():
            file.parent.mkdir(parents=True, exist_ok=True)
        _write(stored, made, owner)
    text = next((file.read_bytes().decode() for file in made.texts), None)
    graph = next(iter(made.graphs), None)
    return ExportResult(path, made.standing, stored.plan.uses_tf32, graph, text, written, made.advice)


def _write(stored: StoredPolicy, made: Export, owner: str) -> None:
    for path, graph in made.graphs.items():
        apart = with_dimensions_apart(graph, stored.stated_profile.unequal)
        save_model(apart, path, {EVIDENCE_KEY: made.standing, SEAL_KEY: UNSEALED}, partial(seal, owner=owner))
    for path, engine in made.engines.items():
        with staged(path) as stand_in:
            shutil.copyfile(engine, stand_in)
    for path, text in made.texts.items():
        with staged(path) as stand_in:
            stand_in.write_bytes(text.encode())
            stand_in.chmod(0o755 if text.startswith("#!") else 0o644)
            seal(stand_in, owner)
    for path in made.obsolete:
        path.unlink(missing_ok=True)


def _destinations(stored: StoredPolicy, made: Export, owner: str) -> list[Destination]:
    def is_vouched_for(sealed: Path, file: Path, *, by_hash: bool = False) -> bool:
        """A file with no room for a seal goes with one that has."""
        is_ours = sealed.is_file() and is_sealed(sealed, owner)
        return is_ours and (not by_hash or sha256(file).encode() in sealed.read_bytes())

    ours: dict[Path, Callable[[Path], bool]]
    ours = dict.fromkeys([*made.texts, *made.graphs], partial(is_sealed, owner=owner))
    for path in (path for path, graph in made.graphs.items() if needs_weight_file(graph)):
        ours[weights_path(path)] = partial(is_vouched_for, path)
    for path in [*made.engines, *made.obsolete]:
        is_engine = path.suffix == ".plan"
        ours[path] = partial(is_vouched_for, next(iter(made.texts)) if is_engine else path, by_hash=is_engine)
    what = f"an unedited export of {stored.path.name}"
    return [Destination.recognised("-o", file, is_ours, what) for file, is_ours in ours.items()]
