"""The accuracy gate: every output of one case against the reference."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from precision_tuner.accuracy.boxes import check_boxes
from precision_tuner.accuracy.checks import NEAR_TIES, Check, is_malformed, worst
from precision_tuner.accuracy.corpus_metrics import CORPUS_METRICS
from precision_tuner.accuracy.custom import check_with_function, part_for_scores
from precision_tuner.accuracy.decisions import Decision, check_decision_on_probe, check_integers, decision_behind
from precision_tuner.accuracy.float_output import Calibration, FloatOutput, calibrate
from precision_tuner.accuracy.floats import LIMIT_OF_RULE
from precision_tuner.accuracy.metrics import METRICS, Pair
from precision_tuner.accuracy.ordering import Selection, find_selections
from precision_tuner.accuracy.padding import used_positions
from precision_tuner.formats.limits import EVERY_OUTPUT, Limits, OutputLimits
from precision_tuner.graph.model import Array, Model, Tensors
from precision_tuner.graph.outputs import OutputTraits, output_traits
from precision_tuner.samples.labels import labels_key
from precision_tuner.samples.shapes import format_shape
from precision_tuner.system.errors import InputError, suggestion


@dataclass(frozen=True)
class Gate:
    outputs: list[str]  # those that are not ignored
    limits: Limits = field(default_factory=Limits)
    decisions: dict[str, Decision] = field(default_factory=dict)
    selections: list[Selection] = field(default_factory=list)
    traits: dict[str, OutputTraits] = field(default_factory=dict)
    padded_axes: dict[str, int] = field(default_factory=dict)
    calibrations: dict[str, Calibration] = field(default_factory=dict)
    on_probe: bool = False  # then only gross errors count
    is_alone: bool = False  # then they also stand in for the metrics that need many samples
    has_blind_rows: bool = False  # then fp32's own answer at padding, or on a probe, is an accident

    @classmethod
    def for_model(cls, model: Model, limits: Limits) -> "Gate":
        boxes = [own.boxes for own in limits.outputs.values() if own.boxes]
        named = [*limits.outputs, *(name for one in boxes for name in one.other_outputs)]
        if unknown := [name for name in named if name not in (*model.outputs, EVERY_OUTPUT)]:
            raise InputError(
                f"accuracy.outputs: the model has no output {unknown[0]!r}.{suggestion(unknown[0], model.outputs)}"
                f" Its outputs are {', '.join(model.outputs)}."
            )
        outputs = [name for name in model.outputs if not limits.of(name).ignore]
        if not outputs:
            raise InputError("accuracy.outputs: every output is ignored, so nothing would be checked. Keep one.")
        decisions = {name: decision for name in outputs if (decision := decision_behind(model, name))}
        return cls(outputs, limits, decisions, find_selections(model), output_traits(model))

    def calibrated(self, samples: Callable[[], Iterable[tuple[Tensors, Tensors]]]) -> "Gate":
        """With each float output's spread over the samples, which are inputs and results, and are read in turn."""

        def outputs(name: str) -> Iterator[FloatOutput]:
            seen = set()  # a repeated result would make a spread look better known than it is
            for inputs, results in samples():
                values = results[name]
                is_graded = values.dtype.kind == "f" and values.size
                if is_graded and (key := (values.shape, hash(values.tobytes()))) not in seen:
                    seen.add(key)
                    yield self._float_output(name, inputs, values)

        found = {name: calibrate(partial(outputs, name), self._traits(name)) for name in self.outputs}
        return replace(self, calibrations=found)

    @property
    def inner_tensors(self) -> list[str]:
        """What the reference must provide beside the outputs."""
        return [name for part in [*self.decisions.values(), *self.selections] for name in part.tensors]

    def unread(self, outputs: Iterable[str]) -> set[str]:
        """The ignored ones that no check of another output needs either."""
        listed = (name for selection in self.selections for name in selection.outputs)
        return set(outputs).difference(self.outputs, self.inner_tensors, self._beside_boxes, listed)

    @property
    def strict(self) -> "Gate":
        """With the default checks on every output that counts, whatever metrics the job sets."""
        return replace(self, limits=self.limits.model_copy(update={"outputs": {}}))

    @property
    def for_rewrites(self) -> "Gate":
        """A rewrite changes fills, so it may not be excused for that."""
        return replace(self.strict, traits={name: replace(one, fills=()) for name, one in self.traits.items()})

    def check(self, inputs: Tensors, reference: Tensors, actual: Tensors) -> list[Check]:
        actual = actual | {name: _as_wide_as(reference[name], actual[name]) for name in reference.keys() & actual}
        checks = {name: self._check_output(name, inputs, reference, actual) for name in self.outputs}
        for selection in [] if self.on_probe else self.selections:
            listed = [name for name in selection.outputs if name in checks and not self._is_matched(name)]
            if listed and actual.keys() >= set(selection.outputs):
                in_order = {name: checks[name] for name in listed}
                checks |= self._in_any_order(selection, in_order, inputs, reference, actual)
        found = [check for name in self.outputs for check in checks[name]]
        if self.on_probe or self.is_alone or is_malformed(found):
            return found
        return [*found, *self._parts_for_scores(inputs, reference, actual)]

    def _parts_for_scores(self, inputs: Tensors, reference: Tensors, actual: Tensors) -> Iterator[Check]:
        """A function that several outputs share is called once."""
        owners = {repr(own): name for name in reversed(self.outputs) if (own := self.limits.of(name)).names_scores}
        for owner in owners.values():
            expected, got = (
                {name: side[name] for name in self.outputs if name in side} for side in (reference, actual)
            )
            yield part_for_scores(owner, expected, got, inputs, self.limits.of(owner))

    def _in_any_order(
        self, selection: Selection, checks: dict[str, list[Check]], inputs: Tensors, reference: Tensors, actual: Tensors
    ) -> dict[str, list[Check]]:
        """The `checks` of a selection's outputs, made again with the items matched if they fail in order."""
        fails = not worst(check for found in checks.values() for check in found).passes
        order, moved = selection.reordered(reference, actual, self.limits.tensor_error) if fails else (None, {})
        for name in checks.keys() & moved.keys():
            again = self._check_output(name, inputs, reference, moved)
            checks[name] = [replace(check, rule=f"{check.rule}_order_free") for check in again]
        if selection.ranking and selection.ranking.in_order:
            name = next(iter(checks))
            cap = Check.near_ties(name, selection.has_new_leader(reference, order))
            checks[name] = [*checks[name], replace(cap, rule=f"{NEAR_TIES}_in_order")]
        return checks

    @cached_property
    def _beside_boxes(self) -> set[str]:
        boxes = filter(None, (self.limits.of(name).boxes for name in self.outputs))
        return {other for one in boxes for other in one.other_outputs}

    def _is_matched(self, name: str) -> bool:
        return name in self._beside_boxes or self.limits.of(name).boxes is not None

    def _traits(self, name: str) -> OutputTraits:
        return self.traits.get(name, OutputTraits())

    def _used(self, name: str, inputs: Tensors, shape: tuple[int, ...]) -> Array | None:
        return used_positions(inputs, shape, self.padded_axes[name]) if name in self.padded_axes else None

    def _float_output(self, name: str, inputs: Tensors, expected: Array) -> FloatOutput:
        values = np.atleast_1d(expected if expected.dtype.kind == "f" else expected.astype(np.float64))
        used = self._used(name, inputs, expected.shape)
        everywhere = np.broadcast_to(True if used is None else used, values.shape)
        return FloatOutput(name, values, everywhere, self._traits(name), self.calibrations.get(name, Calibration()))

    def _check_output(self, name: str, inputs: Tensors, reference: Tensors, results: Tensors) -> list[Check]:
        expected, actual, own = reference[name], results.get(name), self.limits.of(name)
        if actual is None:
            return [Check.absolute(name, "shape", 1, "the output is missing")]
        is_discrete = expected.dtype.kind != "f" or name in self.decisions
        if self.on_probe and (is_discrete or self._traits(name).is_chosen or self._is_matched(name)):
            return self._check_choices_on_probe(name, reference, actual)
        if expected.dtype.kind != "f" and name not in self.limits.outputs:
            own = OutputLimits()  # a tolerance for all outputs must not excuse a wrong id
        if name in self._beside_boxes and name not in self.limits.outputs:
            return []
        checks = [check_boxes(name, reference, results, own.boxes)] if own.boxes else []
        if own.metrics == ["boxes"]:
            return checks  # there may be more or fewer than in the reference

        finding = f"shape {format_shape(actual.shape)} instead of {format_shape(expected.shape)}"
        checks.insert(0, Check.absolute(name, "shape", int(actual.shape != expected.shape), finding))
        if checks[0].error or expected.size == 0:
            return checks
        used = self._used(name, inputs, expected.shape)
        if is_discrete and not own.metrics:
            arguments = (self.decisions.get(name), self.limits.tensor_error, used, not self.has_blind_rows)
            return [*checks, *check_integers(name, reference, actual, *arguments)]

        output, flat = self._float_output(name, inputs, expected), np.atleast_1d(actual)
        checks.append(output.check_finite(flat))
        if checks[-1].error:
            return checks
        limits = self.limits.model_copy(update=_error_limits(own))
        gross = None if self.has_blind_rows or (own.metrics and not own.tensor_error) else limits
        if self.on_probe:
            return [*checks, *output.check_loosely(flat, output.real, gross)]
        if expected.dtype.kind == "f":
            checks += output.check_fills(flat, self.limits, every_large=bool(own.metrics))
        if not own.metrics:
            return [*checks, *output.check_closely(flat, self.limits), *output.check_loosely(flat, ~output.used, gross)]
        left_out = ((~output.real | output.large) & (expected.dtype.kind == "f")).reshape(expected.shape)
        labels = reference.get(labels_key(own.true_labels)) if own.true_labels else None
        pair = Pair(name, expected, actual, inputs, used, left_out, ~output.real.reshape(expected.shape), labels)
        return [*checks, *self._chosen_checks(output, pair, own, limits)]

    def _check_choices_on_probe(self, name: str, reference: Tensors, actual: Array) -> list[Check]:
        """Degenerate inputs are full of ties, so a choice counts only where its scores are known."""
        wrong = int(np.count_nonzero(np.isnan(actual) | (actual == np.inf)))
        checks = [Check.absolute(name, "finite", wrong, f"{wrong} values are NaN or infinite")]
        is_comparable = actual.shape == reference[name].shape and not (self.has_blind_rows or self._is_matched(name))
        if name in self.decisions and is_comparable:
            checks.append(check_decision_on_probe(name, reference, actual, self.decisions[name]))
        return checks

    def _chosen_checks(self, output: FloatOutput, pair: Pair, own: OutputLimits, limits: Limits) -> list[Check]:
        checks, actual, stated = [], np.atleast_1d(pair.actual), _error_limits(own)
        if stated:
            found = output.check_closely(actual, limits)
            checks += [check for check in found if LIMIT_OF_RULE[check.rule] in stated]
        checks += [metric(pair, own) for metric in dict.fromkeys(METRICS[key] for key in own.metrics if key in METRICS)]
        if own.function and not own.names_scores:
            checks.append(check_with_function(pair.name, pair.reference, pair.actual, pair.inputs, own))
        together = [CORPUS_METRICS[key] for key in own.metrics if key in CORPUS_METRICS]
        may_stand_in = together or (own.names_scores and self.is_alone)
        gross = tuple(output.check_loosely(actual, output.used, limits)) if may_stand_in else ()
        return [*checks, *(gross if self.is_alone else (replace(one(pair, own), fallback=gross) for one in together))]


def _error_limits(own: OutputLimits) -> dict[str, float]:
    return {key: getattr(own, key) for key in own.metrics if key in LIMIT_OF_RULE.values()}


def _as_wide_as(expected: Array, actual: Array) -> Array:
    """For an output that the policy gives in fp16."""
    return actual.astype(np.float32) if expected.dtype == np.float32 and actual.dtype == np.float16 else actual
