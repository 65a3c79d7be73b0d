"""The policy: which nodes run in which precision, and the evidence for it."""

from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, PositiveFloat

from precision_tuner.documents import AnyCase, Format, Patterns, Section, read_document
from precision_tuner.errors import InputError
from precision_tuner.files import digest_of
from precision_tuner.graph.accumulate import matrix_products
from precision_tuner.graph.angles import late_sines
from precision_tuner.graph.masks import mask_sources
from precision_tuner.graph.model import Model
from precision_tuner.graph.norms import spelled_norms
from precision_tuner.graph.operators import half_on_request
from precision_tuner.graph.patterns import patterns_for, select
from precision_tuner.graph.quantize import int8_inputs
from precision_tuner.graph.rescale import can_rescale
from precision_tuner.limits import Limits
from precision_tuner.plan import HALF_PRECISIONS, MASK_FILL, PinGroup, Plan, Precision, Rescaling

EDITED = "edited"
Status = Literal["verified", "synthetic", "emulated"]


class ModelIdentity(Section):
    path: str
    sha256: Annotated[str, AnyCase]
    weights_sha256: Annotated[str, AnyCase] | None = None
    graph: Annotated[str, AnyCase] | None = None  # a fingerprint without the weights' values


class LayerRule(Section):
    precision: Annotated[Literal["fp32", "bf16", "int8"], AnyCase]
    nodes: Patterns
    why: str | None = None


def _power_of_two(factor: int) -> int:
    if not 2 <= factor <= 2**16 or factor.bit_count() != 1:
        raise ValueError(f"{factor} would change the results. Use a power of two, such as 8")
    return factor


class RescaleRule(Section):
    by: Annotated[int, AfterValidator(_power_of_two)]
    nodes: Patterns
    why: str | None = None


class MaskRule(Section):
    fill: Annotated[float, Field(lt=0)]
    tensors: Patterns
    why: str | None = None


class PrecisionRules(Section):
    default: Annotated[Precision, AnyCase]
    allow_tf32: bool | None = None
    layers: list[LayerRule] = []  # noqa: RUF012
    rescale: list[RescaleRule] | None = None
    masks: MaskRule | None = None
    fuse_norms: Patterns | None = None
    fp32_accumulation: Patterns | None = None
    early_sines: Patterns | None = None
    also_half: Patterns | None = None
    int8_ranges: dict[str, PositiveFloat] | None = None

    @classmethod
    def describing(
        cls, plan: Plan, groups: Collection[PinGroup], rescaling: Rescaling | None, model: Model
    ) -> "PrecisionRules":
        rescale, ranges = None, dict(plan.int8_ranges)
        if rescaling is not None:
            nodes = patterns_for(rescaling.nodes, _rescalable(model))
            rescale = [RescaleRule(by=rescaling.factor, nodes=nodes, why=rescaling.why)]
        layers = [
            LayerRule(
                precision=group.precision,
                nodes=patterns_for(group.nodes, int8_inputs(model) if group.precision == "int8" else model.float_nodes),
                why=group.why,
            )
            for group in groups
        ]
        why = "mask values too large for half precision; the fp32 outputs are the same with this fill"
        masks = MaskRule(fill=plan.mask_fill, tensors=patterns_for(plan.masks, mask_sources(model)), why=why)
        return cls(
            default=plan.default,
            allow_tf32=plan.allow_tf32 if plan.is_half else None,
            layers=layers,
            rescale=rescale,
            masks=masks if plan.masks else None,
            fuse_norms=patterns_for(plan.fused, model.float_nodes) or None,
            fp32_accumulation=patterns_for(plan.accumulated, matrix_products(model)) or None,
            early_sines=patterns_for(plan.early_sines, late_sines(model)) or None,
            also_half=patterns_for(plan.also_half, half_on_request(model)) or None,
            int8_ranges={name: ranges[name] for name in int8_inputs(model).values() if name in ranges} or None,
        )

    def resolve(self, model: Model) -> Plan:
        """The plan that these rules mean for a model."""
        pinned = self._nodes_in("fp32", model.nodes, "node").intersection(model.float_nodes)
        in_bf16 = self._nodes_in("bf16", model.nodes, "node").intersection(model.float_nodes) - pinned
        if in_bf16 and self.default not in HALF_PRECISIONS:
            raise InputError(f"The policy has bf16 layers, but its default is {self.default}. Make the default fp16.")
        activations = int8_inputs(model)
        in_int8 = self._nodes_in("int8", activations, "node that can run in INT8") - pinned - in_bf16
        factors = {
            name: rule.by
            for rule in self.rescale or []
            for name in select(rule.nodes, _rescalable(model), "matrix product with constant weights")
        }
        return Plan(
            self.default,
            pinned,
            bool(self.allow_tf32) and self.default in HALF_PRECISIONS,
            select(self.masks.tensors if self.masks else [], mask_sources(model), "mask tensor"),
            self.masks.fill if self.masks else MASK_FILL,
            frozenset(factors.items()),
            self._fused(model),
            select(self.fp32_accumulation or [], matrix_products(model), "MatMul"),
            in_bf16,
            in_int8,
            frozenset(map(self._int8_range, (activations[name] for name in sorted(in_int8)))),
            select(self.also_half or [], half_on_request(model), "If, Loop, Scan or Q/DQ node") - pinned,
            select(self.early_sines or [], late_sines(model), "Sin or Cos of a moved angle"),
        )

    def groups(self, model: Model) -> list[PinGroup]:
        """The layer rules with their reasons, each node in the first rule that gives it its type."""
        plan, groups = self.resolve(model), []
        left = {"fp32": plan.pinned, "bf16": plan.in_bf16, "int8": plan.in_int8}
        for rule in self.layers:
            if nodes := select(rule.nodes, model.nodes, "node") & left[rule.precision]:
                left[rule.precision] -= nodes
                groups.append(PinGroup(nodes, rule.why or "kept from the earlier policy", rule.precision))
        return groups

    def _nodes_in(self, precision: str, names: Collection[str], kind: str) -> frozenset[str]:
        patterns = [pattern for rule in self.layers if rule.precision == precision for pattern in rule.nodes]
        return select(patterns, names, kind)

    def _fused(self, model: Model) -> frozenset[str]:
        if not self.fuse_norms:
            return frozenset()
        norms = [norm.nodes for norm in spelled_norms(model)]
        fused = select(self.fuse_norms, frozenset().union(*norms), "node of a spelled-out layer norm")
        return frozenset().union(*(nodes for nodes in norms if not nodes.isdisjoint(fused)))

    def _int8_range(self, tensor: str) -> tuple[str, float]:
        if not self.int8_ranges or tensor not in self.int8_ranges:
            raise InputError(
                f"The policy reads {tensor!r} in INT8, but int8_ranges has no entry for it. Take its reader out of the"
                " int8 rule, or tune again."
            )
        return tensor, self.int8_ranges[tensor]


def _rescalable(model: Model) -> list[str]:
    return [name for name, node in model.float_nodes.items() if can_rescale(model, node)]


class ValueRange(Section):
    min: list[int]
    opt: list[int]
    max: list[int]


class DataEvidence(Section):
    path: str | None = None
    sha256: str | None = None
    samples: int
    held_back: int
    range_ends: int


class LatencyEvidence(Section):
    median_ms: float
    p99_ms: float
    cuda_graph: bool
    target_ms: float | None = None
    target_applies_to: Annotated[Literal["median", "p99"], AnyCase] | None = None
    objective: Annotated[Literal["accurate", "fastest"], AnyCase] | None = None  # where it was not the default


class Baseline(Section):
    passes: bool
    error_to_limit: float | Literal["infinite"]
    median_ms: float | None = None


class EngineEvidence(Section):
    path: str
    sha256: str


class Evidence(Section):
    status: Annotated[Status, AnyCase]
    backend: str | None = None
    lowering: str | None = None
    plan: str | None = None  # the fingerprint of what was measured
    gpu: str | None = None
    versions: dict[str, str] | None = None
    plugins: dict[str, str] | None = None
    reference: str | None = None
    shapes: dict[str, dict[str, str]] | None = None
    shape_values: dict[str, ValueRange] | None = None
    data: DataEvidence | None = None
    latency: LatencyEvidence | None = None
    limits: dict[str, float] | None = None
    metrics: dict[str, dict[str, float]] | None = None
    padding_left_out: list[str] | None = None
    baselines: dict[str, Baseline] | None = None
    engine: EngineEvidence | None = None
    notes: list[str] | None = None
    policy_sha256: str | None = None  # as the search wrote it, or EDITED


class Policy(Section):
    format: Format
    model: ModelIdentity
    precision: PrecisionRules
    accuracy: Limits | None = None  # where the job changed the default gate
    evidence: Evidence | None = None

    @property
    def gate(self) -> Limits:
        recorded = (self.evidence and self.evidence.limits) or {}
        return self.accuracy or Limits().model_copy(
            update={f"{rule}_error": recorded[rule] for rule in ("tensor", "row") if rule in recorded}
        )

    @property
    def is_verified(self) -> bool:
        return self.evidence is not None and self.evidence.status == "verified"

    @property
    def digest(self) -> str:
        """Of all but the model's identity, which changes when it is moved or retrained."""
        return digest_of(
            self.model_dump(exclude_defaults=True, exclude={"model": True, "evidence": {"policy_sha256"}})
        )[:16]

    def with_digest(self, digest: str | None) -> "Policy":
        assert self.evidence is not None
        return self.model_copy(update={"evidence": self.evidence.model_copy(update={"policy_sha256": digest})})

    def is_edited(self, model: Model) -> bool:
        """Whether it holds anything that a search did not write. Without a digest, only the rules can tell."""
        if self.evidence is None or self.evidence.policy_sha256:
            return self.evidence is None or self.evidence.policy_sha256 != self.digest
        try:
            return self.precision.resolve(model).fingerprint() != self.evidence.plan
        except InputError:
            return True


def read_policy(path: Path) -> Policy:
    return read_document(path, Policy)
