"""A precision plan: what a policy asks for, resolved to node names, with no TensorRT in it."""

import hashlib
import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Protocol

from precision_tuner.formats.precisions import HALF_PRECISIONS, ByteType, Precision

# What every half-precision winner has, unless its job waives it. The last two are probes.
Guard = Literal["overflow", "headroom", "underflow", "epsilon", "saturation", "indices", "zeros", "padded_row"]
RANGE_GUARDS: tuple[Guard, ...] = ("overflow", "headroom", "underflow", "epsilon")

# Far below any attention score, yet two such masks added together stay inside half of fp16's range.
MASK_FILL = -16000.0


@dataclass(frozen=True)
class Edit:
    """One use of a rewrite."""

    key: str  # the rewrite's, in a policy
    target: str  # a node or a tensor
    amount: float = 0  # such as a factor
    why: str | None = field(default=None, compare=False)
    digits: str = ""  # one for each channel


@dataclass(frozen=True)
class Plan:
    default: Precision
    pinned: frozenset[str] = frozenset()  # nodes kept in fp32
    allow_tf32: bool = False  # whether fp32 matrix products may use TF32
    rewrites: frozenset[Edit] = frozenset()
    in_bf16: frozenset[str] = frozenset()
    quantized: frozenset[str] = frozenset()
    quantized_ranges: frozenset[tuple[str, float]] = frozenset()  # for their inputs, the largest magnitude to hold
    also_half: frozenset[str] = frozenset()  # If, Loop, Scan and Q/DQ nodes, which otherwise stay in fp32
    taps: tuple[str, ...] = ()  # tensors that become outputs, in an engine that is built only to be measured
    byte_type: ByteType = "int8"  # of the quantized nodes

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
    def uses_fp8(self) -> bool:
        return self.byte_type == "fp8" and bool(self.quantized)

    def edits(self, key: str) -> dict[str, Edit]:
        """Those of one rewrite, by target."""
        return self._edits.get(key, {})

    @cached_property
    def _edits(self) -> dict[str, dict[str, Edit]]:
        edits: dict[str, dict[str, Edit]] = {}
        for edit in self.rewrites:
            edits.setdefault(edit.key, {})[edit.target] = edit
        return edits

    def precision_of(self, node: str) -> Precision:
        """The float type that is asked of a node. `assign_types` says what it gets."""
        if not self.is_half or node in self.pinned:
            return "fp32"
        return "bf16" if node in self.in_bf16 else self.default

    def fingerprint(self) -> str:
        """Policies and studies store it, so this layout is fixed, and a part that a plan does not use adds nothing."""
        edits: dict[str, list[Any]]
        edits = {
            key: sorted((one.target, one.digits or one.amount) for one in part.values())
            for key, part in self._edits.items()
        }
        masks, rescaled = dict(edits.pop("masks", [])), edits.pop("rescale", [])
        parts: dict[str, Collection[Any]] = {"fused": dict(edits.pop("fuse_norms", []))}
        parts["accumulated"] = dict(edits.pop("fp32_accumulation", []))
        parts |= {"in_bf16": self.in_bf16, f"in_{self.byte_type}": self.quantized}
        parts |= {f"{self.byte_type}_ranges": self.quantized_ranges, "also_half": self.also_half, "taps": self.taps}
        parts |= {"early_sines": dict(edits.pop("early_sines", [])), **dict(sorted(edits.items()))}
        fields: list[object] = [self.default, sorted(self.pinned), self.uses_tf32, [*masks]]
        fields += [max(masks.values(), default=MASK_FILL), *rescaled]
        fields += [{name: sorted(part)} for name, part in parts.items() if part]
        return hashlib.sha256(json.dumps(fields).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class PinGroup:
    """Nodes that leave the default precision for one reason."""

    nodes: frozenset[str]
    why: str
    precision: Literal["fp32", "bf16"] | ByteType = "fp32"
    guard: Guard | None = None


class _HasNodes(Protocol):
    @property
    def nodes(self) -> frozenset[str]: ...


def nodes_of(groups: Iterable[_HasNodes]) -> frozenset[str]:
    return frozenset().union(*(group.nodes for group in groups))
