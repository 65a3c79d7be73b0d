"""A precision plan: what a policy asks for, resolved to node names, with no TensorRT in it."""

import hashlib
import json
from dataclasses import dataclass
from typing import Literal

Precision = Literal["fp32", "tf32", "fp16", "bf16"]
HALF_PRECISIONS: tuple[Precision, ...] = ("fp16", "bf16")

# Far below any attention score, yet two such masks added together stay inside half of fp16's range.
MASK_FILL = -16000.0


@dataclass(frozen=True)
class Plan:
    default: Precision
    pinned: frozenset[str] = frozenset()  # nodes kept in fp32
    allow_tf32: bool = False  # whether fp32 matrix products may use TF32
    masks: frozenset[str] = frozenset()  # tensors whose huge values are replaced by `mask_fill`
    mask_fill: float = MASK_FILL
    rescaled: frozenset[tuple[str, int]] = frozenset()  # products whose weights are divided by a power of two

    @property
    def is_half(self) -> bool:
        return self.default in HALF_PRECISIONS

    @property
    def uses_tf32(self) -> bool:
        return self.default == "tf32" or self.allow_tf32

    def precision_of(self, node: str) -> Precision:
        """The type that a node computes in and stores. TF32 is a mode of fp32."""
        return self.default if self.is_half and node not in self.pinned else "fp32"

    def fingerprint(self) -> str:
        fields: list[object] = [self.default, sorted(self.pinned), self.uses_tf32, sorted(self.masks), self.mask_fill]
        fields += sorted(self.rescaled)
        return hashlib.sha256(json.dumps(fields).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class PinGroup:
    """Nodes that stay in fp32 for one reason."""

    nodes: frozenset[str]
    why: str


@dataclass(frozen=True)
class Rescaling:
    """Matrix products whose results overflow, and the power of two that brings them into range."""

    nodes: frozenset[str]
    factor: int
    why: str
