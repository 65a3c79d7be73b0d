"""The policy: which nodes run in which precision, and the evidence for it."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt

from precision_tuner.formats.documents import AnyCase, Format, Patterns, Section, read_document
from precision_tuner.formats.job import ObjectiveName
from precision_tuner.formats.limits import Limits
from precision_tuner.formats.precisions import Precision
from precision_tuner.system.files import digest_of

EDITED = "edited"
EARLIER_REASON = "kept from the earlier policy"  # for a rule that gives none
Status = Literal["verified", "synthetic", "emulated"]


class ModelIdentity(Section):
    path: str
    sha256: Annotated[str, AnyCase]
    weights_sha256: Annotated[str, AnyCase] | None = None
    graph: Annotated[str, AnyCase] | None = None  # a fingerprint without the weights' values


class LayerRule(Section):
    precision: Annotated[Literal["fp32", "bf16", "int8", "fp8"], AnyCase]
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


DigitsByTensor = dict[str, Annotated[str, Field(pattern="^[0-9]+$")]]


class PrecisionRules(Section):
    default: Annotated[Precision, AnyCase]
    allow_tf32: bool | None = None
    inner_nodes: bool | None = None  # whether the patterns also select what is inside an If, Loop or Scan
    pin_indices: bool | None = None  # whether all index arithmetic is in fp32, also what no rule names
    layers: list[LayerRule] = []  # noqa: RUF012
    rescale: list[RescaleRule] | None = None
    masks: MaskRule | None = None
    fuse_norms: Patterns | None = None
    fp32_accumulation: Patterns | None = None
    split_factors: Patterns | None = None
    early_sines: Patterns | None = None
    centre_keys: Patterns | None = None
    chunk_kernels: Patterns | None = None
    hide_lengths: Patterns | None = None
    fold_constants: Patterns | None = None
    equalise: DigitsByTensor | None = None
    int8_unsigned: Patterns | None = None
    int8_balanced: DigitsByTensor | None = None
    half_io: Patterns | None = None
    drop_outputs: Patterns | None = None
    also_half: Patterns | None = None
    int8_ranges: dict[str, PositiveFloat] | None = None
    fp8_ranges: dict[str, PositiveFloat] | None = None


class ValueRange(Section):
    min: list[int]
    opt: list[int]
    max: list[int]


class DataEvidence(Section):
    path: str | None = None
    sha256: str | None = None
    preprocessor: str | None = None
    column: str | None = None
    decoder: str | None = None
    encoder: str | None = None
    samples: int
    held_back: int
    range_ends: int


class LatencyEvidence(Section):
    median_ms: float
    p99_ms: float
    cuda_graph: bool
    target_ms: float | None = None
    target_applies_to: Annotated[Literal["median", "p99"], AnyCase] | None = None
    objective: Annotated[ObjectiveName, AnyCase] | None = None  # where it was not the default


class MemoryEvidence(Section):
    engine_bytes: int
    activation_bytes: int
    max_bytes: PositiveInt | None = None


class Baseline(Section):
    passes: bool
    error_to_limit: float | Literal["infinite"]
    median_ms: float | None = None


class EngineEvidence(Section):
    path: str
    sha256: str
    shapes: str | None = None  # a fingerprint of those that it was built for


class Evidence(Section):
    status: Annotated[Status, AnyCase]
    backend: str | None = None
    lowering: str | None = None
    workspace_bytes: PositiveInt | None = None
    plan: str | None = None  # the fingerprint of what was measured
    selections: dict[str, str] | None = None  # the same for each rule, but by module path where there is one
    gpu: str | None = None
    versions: dict[str, str] | None = None
    plugins: dict[str, str] | None = None
    reference: str | None = None
    shapes: dict[str, dict[str, str]] | None = None
    shape_values: dict[str, ValueRange] | None = None
    unequal_dimensions: list[str] | None = None
    data: DataEvidence | None = None
    latency: LatencyEvidence | None = None
    memory: MemoryEvidence | None = None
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
        stated = {f"{rule}_error": recorded[rule] for rule in ("tensor", "row") if rule in recorded}
        return self.accuracy or Limits().model_copy(update=stated)

    @property
    def is_verified(self) -> bool:
        return self.evidence is not None and self.evidence.status == "verified"

    @property
    def digest(self) -> str:
        """Of all but the model's identity, which changes when it is moved or retrained."""
        fields = self.model_dump(exclude_defaults=True, exclude={"model": True, "evidence": {"policy_sha256"}})
        return digest_of(fields)[:16]

    def with_digest(self, digest: str | None) -> "Policy":
        assert self.evidence is not None
        return self.model_copy(update={"evidence": self.evidence.model_copy(update={"policy_sha256": digest})})


def read_policy(path: Path) -> Policy:
    return read_document(path, Policy)
