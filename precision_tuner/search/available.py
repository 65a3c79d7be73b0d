"""What is left of the job's precisions on this back end, GPU and data."""

from dataclasses import dataclass

from precision_tuner.analysis.findings import Findings
from precision_tuner.formats.plan import Edit, PinGroup
from precision_tuner.formats.precisions import HALF_PRECISIONS, ByteType, Precision
from precision_tuner.graph.foreign import foreign_nodes
from precision_tuner.graph.model import Model
from precision_tuner.lowering.habits import Habits
from precision_tuner.rewrites.chunked_kernels import CHUNK_KERNELS
from precision_tuner.rewrites.folded_constants import FOLD_CONSTANTS
from precision_tuner.rewrites.hidden_lengths import HIDE_LENGTHS
from precision_tuner.samples.shapes import Profile
from precision_tuner.search.scheduler import TrialScheduler
from precision_tuner.system.errors import InputError


@dataclass(frozen=True)
class AvailablePrecisions:
    habits: Habits
    precisions: list[Precision]
    gaps: dict[Precision, PinGroup]  # the nodes that the back end cannot run in each half precision
    has_tf32: bool  # whether the GPU has it, and the user's pins let a pinned product use it
    workarounds: frozenset[Edit]  # for what the builder would do slowly
    mixes_bf16: bool
    byte_types: list[ByteType]
    can_resume_fp32: bool  # from the middle of the model, which plugins prevent
    notes: list[str]

    @property
    def halves(self) -> list[Precision]:
        return [precision for precision in self.precisions if precision in HALF_PRECISIONS]


def _why_not(byte_type: ByteType, scheduler: TrialScheduler, findings: Findings) -> str | None:
    job, evaluator = scheduler.job, scheduler.evaluator
    if not evaluator.backend.runs_quantized:
        return f"the {evaluator.backend.name} back end only simulates it"
    if not job.data:
        return "it is calibrated on real samples only, so pass --data"
    if reason := evaluator.environment.lacks.get(byte_type):
        return reason
    is_for_speed = byte_type not in job.precisions and not scheduler.goal.minds_memory
    if is_for_speed and evaluator.environment.habits.slow_quantized_attention and findings.regions.attentions:
        convolutions = (node.name for node in findings.model.float_nodes_of({"Conv"}))
        if 2 * findings.costs.of_nodes(convolutions) < findings.costs.of_nodes(findings.costs.terms):
            return f"it makes transformers slower with this TensorRT; add {byte_type} to --precisions to try it"
    return None


def _workarounds(model: Model, profile: Profile) -> frozenset[Edit]:
    """A builder takes a length that the profile fixes for a constant, and so needs no help with it."""
    lengths = HIDE_LENGTHS.find(model) if profile.varies_beyond_batch else []
    folded = FOLD_CONSTANTS.on(FOLD_CONSTANTS.find(model))
    return HIDE_LENGTHS.on(lengths) | CHUNK_KERNELS.on(CHUNK_KERNELS.find(model)) | folded


def available_precisions(scheduler: TrialScheduler, findings: Findings, *, forbids_tf32: bool) -> AvailablePrecisions:
    job, evaluator, reference = scheduler.job, scheduler.evaluator, scheduler.reference
    environment, best = evaluator.environment, "best" in job.precisions
    lacks = environment.lacks | ({"tf32": "your pins hold a matrix product to true fp32"} if forbids_tf32 else {})
    notes = [f"{name} skipped: {lacks[name]}" for name in job.float_precisions if name in lacks]
    precisions = [name for name in job.float_precisions if name not in lacks]
    if not precisions:
        raise InputError(f"No precision is left to try ({'; '.join(notes)}). Add fp16 or fp32 to --precisions.")
    if job.lowering not in (None, environment.lowering) and (evaluator.backend.uses_gpu or not job.start_from):
        notes.append(f"this back end has no `{job.lowering}` lowering, so `{environment.lowering}` is used")
    reasons = {name: _why_not(name, scheduler, findings) for name in job.byte_types}
    notes += [f"{name.upper()} skipped: {reason}" for name, reason in reasons.items() if reason]

    gaps, model = {}, evaluator.model
    plugins = frozenset(model.float_nodes.keys() & {one.name for one in foreign_nodes(model) if reference.plugin_free})
    for precision in filter(HALF_PRECISIONS.__contains__, precisions):
        if plugins:
            gaps[precision] = PinGroup(plugins, "what happens inside a plugin cannot be measured")
        elif nodes := evaluator.nodes_without_kernel(precision):
            operators = ", ".join(sorted({model.nodes[name].op_type for name in nodes}))
            why = f"{evaluator.backend.name} has no {precision} kernel for {operators}"
            gaps[precision] = PinGroup(nodes, why)
            notes.append(f"{why}: those nodes stay in fp32")
    return AvailablePrecisions(
        environment.habits,
        precisions,
        gaps,
        has_tf32="tf32" not in lacks,
        workarounds=_workarounds(findings.model, reference.profile)
        if environment.habits.is_weakly_typed
        else frozenset(),
        mixes_bf16=best and "bf16" in precisions,
        byte_types=[name for name in reasons if not reasons[name]],
        can_resume_fp32=reference.plugin_free is None,
        notes=notes,
    )
