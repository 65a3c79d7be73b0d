"""What is left of the job's precisions on this back end, GPU and data."""

from dataclasses import dataclass

from precision_tuner.formats.job import Job
from precision_tuner.formats.plan import PinGroup
from precision_tuner.formats.precisions import HALF_PRECISIONS, Precision
from precision_tuner.graph.foreign import foreign_nodes
from precision_tuner.lowering.habits import Habits
from precision_tuner.search.scheduler import TrialScheduler
from precision_tuner.system.errors import InputError
from precision_tuner.trials.evaluator import Evaluator


@dataclass(frozen=True)
class AvailablePrecisions:
    habits: Habits
    precisions: list[Precision]
    gaps: dict[Precision, PinGroup]  # the nodes that the back end cannot run in each half precision
    mixes_bf16: bool
    mixes_int8: bool
    can_resume_fp32: bool  # from the middle of the model, which plugins prevent
    notes: list[str]

    @property
    def halves(self) -> list[Precision]:
        return [precision for precision in self.precisions if precision in HALF_PRECISIONS]


def why_no_int8(job: Job, evaluator: Evaluator) -> str | None:
    if not evaluator.backend.runs_int8:
        return f"the {evaluator.backend.name} back end only simulates it"
    return None if job.data else "it is calibrated on real samples only, so pass --data"


def available_precisions(scheduler: TrialScheduler, *, forbids_tf32: bool) -> AvailablePrecisions:
    job, evaluator, reference = scheduler.job, scheduler.evaluator, scheduler.reference
    environment, best = evaluator.environment, "best" in job.precisions
    lacks = environment.lacks | ({"tf32": "your pins hold a matrix product to true fp32"} if forbids_tf32 else {})
    notes = [f"{name} skipped: {lacks[name]}" for name in job.float_precisions if name in lacks]
    precisions = [name for name in job.float_precisions if name not in lacks]
    if not precisions:
        raise InputError(f"No precision is left to try ({'; '.join(notes)}). Add fp16 or fp32 to --precisions.")
    if job.lowering not in (None, environment.lowering) and evaluator.backend.uses_gpu:
        notes.append(f"this back end has no `{job.lowering}` lowering, so `{environment.lowering}` is used")
    if no_int8 := best and why_no_int8(job, evaluator):
        notes.append(f"INT8 skipped: {no_int8}")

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
    mixes_bf16, mixes_int8 = best and "bf16" in precisions, best and not no_int8
    can_resume = reference.plugin_free is None
    return AvailablePrecisions(environment.habits, precisions, gaps, mixes_bf16, mixes_int8, can_resume, notes)
