"""What every export target provides."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from precision_tuner.graph.model import Model
from precision_tuner.policies.stored import StoredPolicy

EVIDENCE_KEY = "precision_tuner.evidence"
SEAL_KEY = "precision_tuner.seal"


@dataclass(frozen=True)
class Export:
    """The files to write, each by its path."""

    standing: str  # whether the policy's evidence covers it
    advice: str  # on how to use it
    graphs: dict[Path, Model] = field(default_factory=dict)
    texts: dict[Path, str] = field(default_factory=dict)  # commands or options, each with `UNSEALED` in it
    engines: dict[Path, Path] = field(default_factory=dict)  # copies, whose hash stands in the first text
    obsolete: list[Path] = field(default_factory=list)  # of an earlier export, which would contradict this one


@dataclass(frozen=True)
class Target:
    suffix: str
    make: Callable[[StoredPolicy, Path, int | None], Export]  # given the output's path and a TensorRT version
    versions: tuple[int, ...] = ()  # of TensorRT, where they differ
    is_folder: bool = False


def graph_beside(path: Path) -> Path:
    return path.with_name(f"{path.name}.typed.onnx")
