"""What the job says about particular nodes: the user's own rules, and a policy to start from."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace

from precision_tuner.errors import InputError
from precision_tuner.graph.model import PRODUCT_OPS, Model
from precision_tuner.graph.patterns import select
from precision_tuner.graph.quantize import int8_inputs
from precision_tuner.job import Job
from precision_tuner.plan import PinGroup, Plan, Rescaling
from precision_tuner.policy import LayerRule, PrecisionRules, read_policy
from precision_tuner.search.trial import WARM_START, Candidate


@dataclass(frozen=True)
class Wishes:
    always_fp32: PinGroup
    never_int8: frozenset[str]
    warm_start: Candidate | None
    notes: list[str]
    forbids_tf32: bool  # which is one switch for a whole engine
    kept: tuple[PinGroup, ...] = ()  # the pins of an edited policy that the job starts from
    keeps_edits: bool = False

    @classmethod
    def of(cls, job: Job, model: Model) -> "Wishes":
        pins = PinGroup(
            select(job.always_fp32, model.nodes, "node").intersection(model.float_nodes), "the job asks for it"
        )
        has_product = _has_product(model, [pins])
        wishes = cls(pins, select(job.never_int8, model.nodes, "node") | pins.nodes, None, [], has_product)
        if job.start_from is None:
            return wishes
        rules = (earlier := read_policy(job.start_from)).precision
        with suppress(InputError):
            if earlier.is_edited(model):
                kept = tuple(group for group in rules.groups(model) if group.precision == "fp32")
                without_tf32 = not rules.resolve(model).uses_tf32 and _has_product(model, kept)
                wishes = replace(wishes, kept=kept, keeps_edits=True, forbids_tf32=has_product or without_tf32)
        if pins.nodes:
            own = LayerRule(precision="fp32", nodes=job.always_fp32, why=pins.why)
            rules = rules.model_copy(update={"layers": [own, *rules.layers]})
        if has_product:
            default = "fp32" if rules.default == "tf32" else rules.default
            rules = rules.model_copy(update={"default": default, "allow_tf32": False})
        try:
            candidate = _candidate(rules, model, job, wishes.never_int8)
        except InputError as error:
            note = f"{job.start_from} does not fit, so the search starts afresh ({error})"
            return replace(wishes, notes=[note], keeps_edits=False)
        return replace(wishes, warm_start=replace(candidate, is_edited=wishes.keeps_edits))


def _has_product(model: Model, groups: Iterable[PinGroup]) -> bool:
    return any(model.nodes[name].op_type in PRODUCT_OPS for group in groups for name in group.nodes)


def with_int8_only_in(plan: Plan, nodes: frozenset[str], model: Model) -> Plan:
    tensors = {tensor for name, tensor in int8_inputs(model).items() if name in nodes}
    return replace(plan, in_int8=nodes, int8_ranges=frozenset(one for one in plan.int8_ranges if one[0] in tensors))


def _candidate(rules: PrecisionRules, model: Model, job: Job, never_int8: frozenset[str]) -> Candidate:
    plan, groups = rules.resolve(model), rules.groups(model)
    if plan.default not in job.float_precisions or ((plan.in_int8 or plan.in_bf16) and "best" not in job.precisions):
        raise InputError("it uses a precision that --precisions leaves out")
    if plan.in_int8 and not job.data:
        raise InputError("INT8 needs --data")
    if len({factor for _, factor in plan.rescaled}) > 1:
        raise InputError("it rescales by several factors")
    in_int8 = plan.in_int8 - never_int8
    plan = with_int8_only_in(plan, in_int8, model)
    groups = [replace(group, nodes=group.nodes & in_int8) if group.precision == "int8" else group for group in groups]
    rescaling = None
    for rule in (rules.rescale or [])[:1]:
        rescaling = Rescaling(frozenset(dict(plan.rescaled)), rule.by, rule.why or "kept from the earlier policy")
    return Candidate(WARM_START, plan, tuple(group for group in groups if group.nodes), rescaling)
