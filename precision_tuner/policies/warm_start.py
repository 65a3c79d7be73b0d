"""From a job's own rules and the policy that it starts from to constraints on the search."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from precision_tuner.formats.job import Job
from precision_tuner.formats.patterns import matching, select
from precision_tuner.formats.plan import Edit, PinGroup, nodes_of
from precision_tuner.formats.policy import PrecisionRules, read_policy
from precision_tuner.formats.precisions import BYTE_TYPES
from precision_tuner.graph.decoder import is_cache
from precision_tuner.graph.flat import flat
from precision_tuner.graph.model import PRODUCT_OPS, Model
from precision_tuner.graph.modules import module_paths
from precision_tuner.lowering.quantization import quantized_only_in
from precision_tuner.policies.rules import is_edited, pin_groups, resolve_rules
from precision_tuner.rewrites.boundary import DROP_OUTPUTS, HALF_IO
from precision_tuner.rewrites.split_factors import SPLIT_FACTORS
from precision_tuner.search.user_constraints import UserConstraints
from precision_tuner.system.errors import InputError
from precision_tuner.trials.trial import WARM_START, Candidate


def user_constraints(job: Job, model: Model) -> UserConstraints:
    model = flat(model)
    named = partial(select, names=model.nodes, kind="node", paths=module_paths(model.main), by_both=True)
    pins = PinGroup(named(job.always_fp32).intersection(model.float_nodes), "the job asks for it")
    has_product = _has_product(model, [pins])
    constraints = UserConstraints(pins, named(job.never_int8) | pins.nodes, None, [], has_product)
    if job.start_from is None:
        return replace(constraints, boundary=_boundary(job, model, PrecisionRules(default="fp32")))
    rules = (earlier := read_policy(job.start_from)).precision
    constraints = replace(constraints, boundary=_boundary(job, model, rules))
    with suppress(InputError):
        if is_edited(earlier, model):
            kept = tuple(group for group in pin_groups(rules, model) if group.precision == "fp32")
            without_tf32 = not resolve_rules(rules, model).uses_tf32 and _has_product(model, kept)
            constraints = replace(constraints, kept=kept, keeps_edits=True, forbids_tf32=has_product or without_tf32)
    if has_product:
        default = "fp32" if rules.default == "tf32" else rules.default
        rules = rules.model_copy(update={"default": default, "allow_tf32": False})
    try:
        candidate = _candidate(rules, model, job, constraints)
    except InputError as error:
        note = f"{job.start_from} does not fit, so the search starts afresh ({error})"
        return replace(constraints, notes=[note], keeps_edits=False)
    return replace(constraints, warm_start=replace(candidate, is_edited=constraints.keeps_edits))


def _boundary(job: Job, model: Model, earlier: PrecisionRules) -> frozenset[Edit]:
    """As the job says, or else as the policy that it starts from has it."""

    def chosen(is_asked: bool | None, patterns: list[str] | None, names: list[str]) -> list[str]:
        if is_asked is not None:
            return names * is_asked
        return [name for pattern in patterns or () for name in matching(pattern, names)]

    ignored = [name for name in model.outputs if job.accuracy.of(name).ignore]
    if job.drop_ignored and (job.accuracy.rollout or not ignored or (job.encoder and any(map(is_cache, ignored)))):
        raise InputError(
            "drop_ignored needs an output with `ignore: true` under accuracy.outputs, and a job without a rollout."
        )
    dropped = chosen(job.drop_ignored, earlier.drop_outputs, ignored)
    in_half = chosen(job.half_io, earlier.half_io, [name for name in HALF_IO.find(model) if name not in dropped])
    return DROP_OUTPUTS.on(dropped) | HALF_IO.on(in_half)


def _has_product(model: Model, groups: Iterable[PinGroup]) -> bool:
    return any(model.nodes[name].op_type in PRODUCT_OPS for name in nodes_of(groups))


def _candidate(rules: PrecisionRules, model: Model, job: Job, constraints: UserConstraints) -> Candidate:
    plan, own = resolve_rules(rules, model), constraints.always_fp32
    parts = {part: getattr(plan, part) - own.nodes for part in ("in_bf16", "quantized", "also_half")}
    plan = replace(plan, pinned=plan.pinned | own.nodes, rewrites=plan.rewrites - SPLIT_FACTORS.on(own.nodes), **parts)
    groups = [own, *(replace(group, nodes=group.nodes - own.nodes) for group in pin_groups(rules, model))]
    is_left_out = plan.default not in job.float_precisions or (plan.quantized and plan.byte_type not in job.byte_types)
    if is_left_out or (plan.in_bf16 and "best" not in job.precisions):
        raise InputError("it uses a precision that --precisions leaves out")
    if plan.quantized and not job.data:
        raise InputError(f"{plan.byte_type.upper()} needs --data")
    quantized = plan.quantized - constraints.never_int8
    plan = quantized_only_in(plan, quantized, model)
    groups = [replace(one, nodes=one.nodes & quantized) if one.precision in BYTE_TYPES else one for one in groups]
    return Candidate(WARM_START, plan, tuple(group for group in groups if group.nodes))
