"""A precision plan: what a policy asks for, resolved to node names, with no TensorRT in it."""

import hashlib
import json
from dataclasses import dataclass
from typing import Literal, get_args

Precision = Literal["fp32", "tf32", "fp16", "bf16"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)  # the widest first
HALF_PRECISIONS: tuple[Precision, ...] = ("fp16", "bf16")
# What every half-precision winner has, unless its job waives it. The last two are probes.
Guard = Literal["overflow", "headroom", "underflow", "epsilon", "saturation", "indices", "zeros", "padded_row"]
RANGE_GUARDS: tuple[Guard, ...] = ("overflow", "headroom", "underflow", "epsilon")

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
    fused: frozenset[str] = frozenset()  # the nodes of decomposed norms that become one LayerNormalization each
    accumulated: frozenset[str] = frozenset()  # fp16 products that sum in fp32
    in_bf16: frozenset[str] = frozenset()
    in_int8: frozenset[str] = frozenset()
    int8_ranges: frozenset[tuple[str, float]] = frozenset()  # for their inputs, the magnitude that becomes 127
    also_half: frozenset[str] = frozenset()  # If, Loop, Scan and Q/DQ nodes, which otherwise stay in fp32
    early_sines: frozenset[str] = frozenset()  # Sin and Cos nodes that are taken before their angle is moved

    @property
    def is_half(self) -> bool:
        return self.default in HALF_PRECISIONS

    @property
    def uses_tf32(self) -> bool:
        return self.default == "tf32" or self.allow_tf32

    @property
    def uses_bf16(self) -> bool:
        return self.default == "bf16" or bool(self.in_bf16)

    @property
    def beyond_fp16(self) -> frozenset[str]:
        """The nodes whose values may leave fp16's range."""
        return self.pinned.union(dict(self.rescaled), self.in_bf16)

    def precision_of(self, node: str) -> Precision:
        """The float type that a node computes in and stores. TF32 is a mode of fp32."""
        if not self.is_half or node in self.pinned:
            return "fp32"
        return "bf16" if node in self.in_bf16 else self.default

    def is_within(self, other: "Plan") -> bool:
        """Whether `other` is this plan with at most more fp32 work, and so cannot be faster."""
        same = ("default", "fused", "in_bf16", "in_int8", "early_sines")
        return (
            all(getattr(self, name) == getattr(other, name) for name in same)
            and self.pinned <= other.pinned
            and self.accumulated <= other.accumulated | other.pinned
            and other.also_half <= self.also_half
            and self.uses_tf32 >= other.uses_tf32
        )

    def fingerprint(self) -> str:
        """Stored in policies, so a part that a plan does not use must leave it unchanged."""
        fields: list[object] = [self.default, sorted(self.pinned), self.uses_tf32, sorted(self.masks), self.mask_fill]
        fields += sorted(self.rescaled)
        optional = ("fused", "accumulated", "in_bf16", "in_int8", "int8_ranges", "also_half", "early_sines")
        fields += [{name: sorted(part)} for name in optional if (part := getattr(self, name))]
        return hashlib.sha256(json.dumps(fields).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class PinGroup:
    """Nodes that leave the default precision for one reason."""

    nodes: frozenset[str]
    why: str
    precision: Literal["fp32", "bf16", "int8"] = "fp32"
    guard: Guard | None = None


@dataclass(frozen=True)
class Rescaling:
    """Matrix products whose results overflow, and the power of two that brings them into range."""

    nodes: frozenset[str]
    factor: int
    why: str

    @property
    def factors(self) -> frozenset[tuple[str, int]]:
        return frozenset((name, self.factor) for name in self.nodes)
