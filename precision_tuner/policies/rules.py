"""Write a plan as a policy's rules, and resolve those rules to a plan for a model."""

from collections.abc import Collection
from functools import partial

from precision_tuner.formats.patterns import patterns_for, select
from precision_tuner.formats.plan import HALF_PRECISIONS, MASK_FILL, PinGroup, Plan, Rescaling
from precision_tuner.formats.policy import LayerRule, MaskRule, Policy, PrecisionRules, RescaleRule
from precision_tuner.graph.model import Model
from precision_tuner.lowering.int8 import int8_inputs
from precision_tuner.lowering.operators import half_on_request
from precision_tuner.rewrites.early_sines import late_sines
from precision_tuner.rewrites.fp32_sums import matrix_products
from precision_tuner.rewrites.fused_norms import decomposed_norms
from precision_tuner.rewrites.masks import mask_sources
from precision_tuner.rewrites.rescale import can_rescale
from precision_tuner.system.errors import InputError


def rules_for(plan: Plan, groups: Collection[PinGroup], rescaling: Rescaling | None, model: Model) -> PrecisionRules:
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
    return PrecisionRules(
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


def resolve_rules(rules: PrecisionRules, model: Model) -> Plan:
    """The plan that these rules mean for a model."""
    pinned = _nodes_in(rules, "fp32", model.nodes, "node").intersection(model.float_nodes)
    in_bf16 = _nodes_in(rules, "bf16", model.nodes, "node").intersection(model.float_nodes) - pinned
    if in_bf16 and rules.default not in HALF_PRECISIONS:
        raise InputError(f"The policy has bf16 layers, but its default is {rules.default}. Make the default fp16.")
    activations = int8_inputs(model)
    in_int8 = _nodes_in(rules, "int8", activations, "node that can run in INT8") - pinned - in_bf16
    factors = {
        name: rule.by
        for rule in rules.rescale or []
        for name in select(rule.nodes, _rescalable(model), "matrix product with constant weights")
    }
    return Plan(
        rules.default,
        pinned,
        bool(rules.allow_tf32) and rules.default in HALF_PRECISIONS,
        select(rules.masks.tensors if rules.masks else [], mask_sources(model), "mask tensor"),
        rules.masks.fill if rules.masks else MASK_FILL,
        frozenset(factors.items()),
        _fused(rules, model),
        select(rules.fp32_accumulation or [], matrix_products(model), "MatMul"),
        in_bf16,
        in_int8,
        frozenset(map(partial(_int8_range, rules), (activations[name] for name in sorted(in_int8)))),
        select(rules.also_half or [], half_on_request(model), "If, Loop, Scan or Q/DQ node") - pinned,
        select(rules.early_sines or [], late_sines(model), "Sin or Cos of a moved angle"),
    )


def pin_groups(rules: PrecisionRules, model: Model) -> list[PinGroup]:
    """The layer rules with their reasons, each node in the first rule that gives it its type."""
    plan, groups = resolve_rules(rules, model), []
    left = {"fp32": plan.pinned, "bf16": plan.in_bf16, "int8": plan.in_int8}
    for rule in rules.layers:
        if nodes := select(rule.nodes, model.nodes, "node") & left[rule.precision]:
            left[rule.precision] -= nodes
            groups.append(PinGroup(nodes, rule.why or "kept from the earlier policy", rule.precision))
    return groups


def _nodes_in(rules: PrecisionRules, precision: str, names: Collection[str], kind: str) -> frozenset[str]:
    patterns = [pattern for rule in rules.layers if rule.precision == precision for pattern in rule.nodes]
    return select(patterns, names, kind)


def _fused(rules: PrecisionRules, model: Model) -> frozenset[str]:
    if not rules.fuse_norms:
        return frozenset()
    norms = [norm.nodes for norm in decomposed_norms(model)]
    fused = select(rules.fuse_norms, frozenset().union(*norms), "node of a decomposed layer norm")
    return frozenset().union(*(nodes for nodes in norms if not nodes.isdisjoint(fused)))


def _int8_range(rules: PrecisionRules, tensor: str) -> tuple[str, float]:
    if not rules.int8_ranges or tensor not in rules.int8_ranges:
        raise InputError(
            f"The policy reads {tensor!r} in INT8, but int8_ranges has no entry for it. Take its reader out of the"
            " int8 rule, or tune again."
        )
    return tensor, rules.int8_ranges[tensor]


def is_edited(policy: Policy, model: Model) -> bool:
    """Whether it holds anything that a search did not write. Without a digest, only the rules can tell."""
    if policy.evidence is None or policy.evidence.policy_sha256:
        return policy.evidence is None or policy.evidence.policy_sha256 != policy.digest
    try:
        return resolve_rules(policy.precision, model).fingerprint() != policy.evidence.plan
    except InputError:
        return True


def _rescalable(model: Model) -> list[str]:
    return [name for name, node in model.float_nodes.items() if can_rescale(model, node)]
