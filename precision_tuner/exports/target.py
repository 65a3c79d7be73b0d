"""What every export target provides."""

from collections.abc import Callable
from dataclasses import dataclass

from precision_tuner.graph.model import Model
from precision_tuner.policies.stored import StoredPolicy

EVIDENCE_KEY = "precision_tuner.evidence"
SEAL_KEY = "precision_tuner.seal"


@dataclass(frozen=True)
class Export:
    graph: Model
    standing: str  # whether the policy's evidence covers it
    text: str | None = None  # a command or options that refer to the graph


@dataclass(frozen=True)
class Target:
    suffix: str
    make: Callable[[StoredPolicy, str, int | None], Export]  # given the graph's file name and a TensorRT version
    versions: tuple[int, ...] = ()  # of TensorRT, where they differ
    mode: int = 0o644
