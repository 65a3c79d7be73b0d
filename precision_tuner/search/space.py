"""The candidates that the search may try, as a few parameters."""

from collections.abc import Sequence, Set
from dataclasses import replace
from functools import cached_property

from precision_tuner.analysis.blame import Blame, assign_blame
from precision_tuner.analysis.findings import Findings
from precision_tuner.analysis.rankings import SPLITTABLE, Rankings
from precision_tuner.analysis.segments import Segment, find_segments
from precision_tuner.analysis.sensitivity import Culprit, Sensitivity, by_kind
from precision_tuner.formats.plan import RANGE_GUARDS, Edit, PinGroup, Plan, nodes_of
from precision_tuner.formats.precisions import Precision
from precision_tuner.graph.model import MOVEMENT_OPS, has_products
from precision_tuner.graph.regions import ATTENTION, Region
from precision_tuner.lowering.operators import QDQ_OPS, half_on_request
from precision_tuner.lowering.quantization import FOR_INT8, quantized_only_in
from precision_tuner.lowering.types import nodes_without_half
from precision_tuner.rewrites.boundary import HALF_IO
from precision_tuner.rewrites.chunked_kernels import CHUNK_KERNELS
from precision_tuner.rewrites.early_sines import EARLY_SINES
from precision_tuner.rewrites.fp32_sums import FP32_SUMS
from precision_tuner.rewrites.fused_norms import FUSE_NORMS
from precision_tuner.rewrites.hidden_lengths import HIDE_LENGTHS
from precision_tuner.rewrites.masks import SAFE_MASKS
from precision_tuner.rewrites.rescale import RESCALE
from precision_tuner.rewrites.split_factors import SPLIT_FACTORS
from precision_tuner.rewrites.table import AT_BOUNDARY, rewrites_in
from precision_tuner.search.available import AvailablePrecisions
from precision_tuner.search.configuration import Configuration, Pins
from precision_tuner.search.user_constraints import UserConstraints
from precision_tuner.trials.trial import Candidate, Trial


class Space:
    def __init__(
        self, findings: Findings, rankings: Rankings, available: AvailablePrecisions, constraints: UserConstraints
    ) -> None:
        self.findings = findings
        self.precisions = available.precisions
        self.halves = available.halves
        self.habits = available.habits
        self.has_tf32 = available.has_tf32
        self._rankings = rankings
        self._available = available
        self._constraints = constraints
        self._gaps = available.gaps
        self._candidates: dict[Configuration, Candidate] = {}
        self._blames: dict[Configuration, Blame] = {}

    def root(self, half: Precision) -> Configuration:
        return Configuration(half, guarded=True)

    def roots(self) -> list[Configuration]:
        """The foot of each ladder, whose rungs go ever deeper along a ranking."""
        roots = list(map(self.root, self.halves))
        if "fp16" in self.halves:
            fp16 = self.root("fp16")
            if self.habits.fp32_sums_are_cheap and self.sensitivity(fp16).drifts:
                roots.append(replace(fp16, accumulate=True))
            if self._available.mixes_bf16:
                roots.append(replace(fp16, bf16_for_range=True))
            quantized = [replace(fp16, int8=name == "int8", fp8=name == "fp8") for name in self._available.byte_types]
            roots += [root for root in quantized if self.sensitivity(root).regions]
        return roots

    def rounds_by_tf32(self, config: Configuration) -> bool:
        return config.allow_tf32 and self.has_tf32

    def fuses_without_need(self, root: Configuration) -> bool:
        """Whether the plain precision lacks guards, none of them in a norm. Fused norms can be the slower form."""
        missing, norms = self.candidate(Configuration(root.base)).missing_guards, self.findings.fusable
        return bool(missing and norms) and all(norms.isdisjoint(group.nodes) for group in missing)

    def ladder(self, root: Configuration) -> list[Configuration]:
        depths = range(len(self.sensitivity(root).ranking) + (not root.byte_type))
        rungs = [replace(root, depth=depth) for depth in depths]
        if root.base == "tf32":
            return [rung for rung in rungs if self.culprits(rung)]
        return rungs if root.byte_type else rungs + [replace(rung, pin_attention=False) for rung in rungs]

    def all_pinned(self, half: Precision) -> Configuration:
        nodes = tuple(sorted(nodes_of(self.findings.regions.partition)))
        pins = Pins(nodes, "engines with fewer pins fail", is_unexplained=True)
        return replace(self.root(half), pins=(pins,), halved=True, bridges=True, allow_tf32=False)

    def pieces(self, nodes: Set[str]) -> list[Region]:
        """The smallest groups of these nodes that make sense to pin, in the order of the segments."""
        return [piece for segment in self._segments for piece in self.findings.regions.within(segment.nodes & nodes)]

    @cached_property
    def _segments(self) -> list[Segment]:
        return find_segments(self.findings.model, self.findings.regions)

    @property
    def can_be_tapped(self) -> bool:
        return self._available.can_resume_fp32 and len(self._segments) > 1

    def blame(self, config: Configuration, tapped: Trial) -> Blame:
        """From the trial of that configuration with taps."""
        if config not in self._blames:
            arguments = (self.sensitivity(config), tapped.plan.pinned, self._segments, tapped.segment_errors)
            self._blames[config] = assign_blame(*arguments, tapped.ratio(tapped.segment_errors))
        return self._blames[config]

    def sensitivity(self, config: Configuration) -> Sensitivity:
        return self._rankings.of(self.findings, config.byte_type or config.base)

    def culprits(self, config: Configuration) -> list[Culprit]:
        """Those that the configuration takes out of its lowest precision."""
        ranked = self.sensitivity(config).ranking[: config.depth] if config.depth else []
        if config.base == "tf32":
            return [culprit for culprit in ranked if culprit.kind == SPLITTABLE]
        return [culprit for culprit in ranked if config.pin_attention or culprit.kind != ATTENTION]

    def candidate(self, config: Configuration) -> Candidate:
        if config not in self._candidates:
            kept = self._constraints.kept  # so that the policy still lists them
            found = Candidate(config.base, Plan(config.base, nodes_of(kept)), kept)
            if config.base in self.halves:
                found = self._quantized(config) if config.byte_type else self._in_half(config)
            found = self._with_splits(found, config) if config.is_split_tf32 else found
            found = found.with_taps(self._segments, self.findings.cases) if config.taps else found
            self._candidates[config] = replace(self.assessed(found), parameters=config.parameters)
        return self._candidates[config]

    @cached_property
    def kept_in_fp32(self) -> dict[str, PinGroup]:
        """The inputs and outputs that the user wants in fp16, and that would break a guard."""
        wanted = frozenset(edit.target for edit in self._constraints.boundary if edit.key == HALF_IO.key)
        return self.findings.unfit_for_fp16(wanted)

    def assessed(self, candidate: Candidate) -> Candidate:
        """With the inputs and outputs that the user asks for."""
        inner = frozenset(edit for edit in candidate.plan.rewrites if edit.key not in (one.key for one in AT_BOUNDARY))
        edits = inner | self._constraints.boundary - HALF_IO.on(self.kept_in_fp32)
        candidate = replace(candidate, plan=replace(candidate.plan, rewrites=edits))
        missing = tuple(self.findings.missing_guards(candidate.plan))
        nodes = self.findings.model.nodes
        products = sum(has_products(nodes[name]) for name in candidate.plan.pinned & nodes.keys())
        return replace(candidate, work=self.work(candidate.plan), pinned_products=products, missing_guards=missing)

    def with_guards(self, earlier: Candidate) -> Candidate:
        """An earlier policy, with the guards that it lacks. Its norms are fused where that spares them pins."""
        plan = self.assessed(earlier).plan
        if missing := self.findings.missing_guards(plan):
            is_spared = any(not group.nodes.isdisjoint(self.findings.fusable) for group in missing)
            plan = replace(plan, rewrites=plan.rewrites | FUSE_NORMS.on(self.findings.fusable)) if is_spared else plan
            missing = self.findings.missing_guards(plan)
        added = nodes_of(missing)
        groups = [replace(group, nodes=kept) for group in earlier.groups if (kept := group.nodes - added)]
        quantized = plan.quantized - added
        plan = quantized_only_in(plan, quantized, self.findings.model)
        plan = replace(plan, rewrites=plan.rewrites - SPLIT_FACTORS.on(added))
        plan = replace(plan, pinned=plan.pinned | added, in_bf16=plan.in_bf16 - added, also_half=plan.also_half - added)
        return self.assessed(replace(earlier, plan=plan, groups=(*groups, *missing)))

    def work(self, plan: Plan) -> float:
        """With fp32 alone there is nothing to weigh, and no need to measure shapes."""
        return self.findings.costs.of_plan(plan) if self.precisions != ["fp32"] else 1

    def _with_splits(self, tf32: Candidate, config: Configuration) -> Candidate:
        products = nodes_of(self.culprits(config))
        workarounds = {edit for edit in self._available.workarounds if edit.key != HIDE_LENGTHS.key}
        plan = replace(tf32.plan, rewrites=SPLIT_FACTORS.on(products) | workarounds)
        others = [rewrite.label for rewrite in rewrites_in(plan) if rewrite is not SPLIT_FACTORS]
        return replace(tf32, label=", ".join([f"tf32 + {len(products)} split product(s)", *others]), plan=plan)

    def _in_half(self, config: Configuration) -> Candidate:
        findings, nodes = self.findings, self.findings.model.nodes
        named = [("", self._gaps[config.base])] if config.base in self._gaps else []
        named.append(("your pins", self._constraints.always_fp32))
        named += [("your pins", group) for group in self._constraints.kept]
        plan = Plan(config.base)
        if config.guarded:
            guards = findings.guards(config.base, rewrites=config.rewrites)
            workarounds = self._available.workarounds if config.rewrites else frozenset()
            plan = replace(guards.plan, rewrites=guards.plan.rewrites | workarounds)
            named += [("bf16 products", group) for group in self._in_bf16(guards.groups) if config.bf16_for_range]
            named += [("range pins", group) for group in guards.groups]
            named += [("rounding pins", group) for group in self._rounding_pins(config, guards.plan.pinned)]

        taken = {name for name in nodes if not config.pin_movement and nodes[name].op_type in MOVEMENT_OPS}
        kept = [group for part, group in named if part != "rounding pins" and group.guard in (None, *RANGE_GUARDS)]
        taken = taken - nodes_of(kept)
        groups, parts = [], [str(config.base)]
        for part, group in named:
            if added := group.nodes - taken:
                taken |= added
                groups.append(replace(group, nodes=added))
                parts.append(part)
        pinned, in_bf16 = (nodes_of(one for one in groups if one.precision == name) for name in ("fp32", "bf16"))
        edits = plan.rewrites | findings.wherever_exact(FP32_SUMS) if config.accumulate else plan.rewrites
        edits = frozenset(edit for edit in edits if self._still_applies(edit, pinned))
        may_use_tf32 = config.allow_tf32 and not self._constraints.forbids_tf32
        allow_tf32 = may_use_tf32 or not any(has_products(nodes[name]) for name in pinned & nodes.keys())
        edits |= self._splitting(config, pinned - nodes_of(kept) - plan.pinned)
        plan = Plan(config.base, pinned, allow_tf32, edits, in_bf16, also_half=plan.also_half - pinned)
        left = half_on_request(findings.model) - pinned - plan.also_half
        is_left = any(nodes[name].op_type not in QDQ_OPS or not self.habits.is_weakly_typed for name in left)
        return Candidate(_label(parts, plan) + ", If/Loop/Scan and Q/DQ left in fp32" * is_left, plan, tuple(groups))

    def _splitting(self, config: Configuration, rounding_pins: frozenset[str]) -> frozenset[Edit]:
        is_blind = config.halved and not config.depth and all(one.is_unexplained for one in config.pins)
        is_wanted = (
            rounding_pins and self.rounds_by_tf32(config) and config.guarded and config.rewrites and not is_blind
        )
        return SPLIT_FACTORS.on(self.sensitivity(config).worth_splitting & rounding_pins if is_wanted else ())

    def _still_applies(self, edit: Edit, pinned: frozenset[str]) -> bool:
        """Chunks may need a pin, which replaces a product's other rewrites. The user's pins keep a sine unrounded."""
        if edit.key == CHUNK_KERNELS.key:
            return edit.target in pinned or not self.findings.exposed_by_chunking(edit.target)
        if edit.key == EARLY_SINES.key:
            readers = self.findings.model.consumers(self.findings.model.nodes[edit.target].output[0])
            return self._constraints.always_fp32.nodes.isdisjoint([edit.target, *(one.name for one in readers)])
        return edit.target not in pinned or edit.key not in (RESCALE.key, FP32_SUMS.key)

    def _in_bf16(self, groups: Sequence[PinGroup]) -> list[PinGroup]:
        """bf16 has fp32's range at fp16's speed, which only a product gains much from."""
        products = self.findings.costs.terms.keys() - self.findings.regions.index_arithmetic
        products -= self._gaps["bf16"].nodes if "bf16" in self._gaps else set()
        return [PinGroup(group.nodes & products, group.why, "bf16") for group in groups if group.guard in RANGE_GUARDS]

    def _rounding_pins(self, config: Configuration, required: frozenset[str]) -> list[PinGroup]:
        why, regions = "rounding: these {} cause {:.1%} of the squared error in emulation", self.findings.regions
        groups = [PinGroup(one.nodes, why.format(one.kind, one.share)) for one in by_kind(self.culprits(config))]
        groups += [PinGroup(frozenset(one.nodes), one.why) for one in config.pins]
        if config.bridges or (groups and not self.habits.pinned_moves_are_costly):
            in_fp32 = required | nodes_of(groups) | nodes_without_half(self.findings.model, config.base)
            bridges = regions.bridges(in_fp32)
            groups.append(PinGroup(bridges, "rounding: these carry values between fp32 nodes"))
        return groups

    def _quantized(self, config: Configuration) -> Candidate:
        floats = self.candidate(self.root(config.base))
        sensitive = self.culprits(config)
        nodes = (whole := self.sensitivity(config).plan).quantized - nodes_of(sensitive)
        why = "calibrated on the samples"
        if sensitive:
            share = sum(culprit.share for culprit in sensitive)
            why += f"; the layers left in float would cause {share:.1%} of the squared error in emulation"
        plan = replace(floats.plan, quantized_ranges=whole.quantized_ranges, byte_type=whole.byte_type)
        for_int8 = {one for one in whole.rewrites if one.key in FOR_INT8}
        plan = replace(plan, rewrites=(plan.rewrites - CHUNK_KERNELS.on(nodes)) | for_int8)
        plan = quantized_only_in(plan, nodes, self.findings.model)
        layers = len(nodes & self.findings.costs.terms.keys())
        label = f"best: {layers} layers in {whole.byte_type} + {floats.label}"
        return replace(floats, label=label, plan=plan, groups=(*floats.groups, PinGroup(nodes, why, whole.byte_type)))


def _label(parts: list[str], plan: Plan) -> str:
    if SAFE_MASKS.targets(plan) and "range pins" not in parts:
        parts = [*parts, "safe masks"]
    options = [rewrite.label for rewrite in rewrites_in(plan) if rewrite.label]
    options += ["If/Loop/Scan and Q/DQ too"] * bool(plan.also_half) + ["TF32 off"] * (not plan.allow_tf32)
    name = " + ".join(dict.fromkeys(filter(None, parts)))
    name = name.replace("rounding pins", f"rounding pins ({len(plan.pinned)} in all)")
    return ", ".join([name, *options])
