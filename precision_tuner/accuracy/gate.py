"""The accuracy gate: every output of one sample against the reference."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from precision_tuner.accuracy.boxes import check_boxes
from precision_tuner.accuracy.checks import Check, worst
from precision_tuner.accuracy.custom import check_with_function
from precision_tuner.accuracy.decisions import Decision, check_integers, decision_behind
from precision_tuner.accuracy.fills import check_fills, mask_fills
from precision_tuner.accuracy.floats import check_finite, check_floats
from precision_tuner.accuracy.metrics import METRICS, Pair
from precision_tuner.accuracy.ordering import Selection, find_selections
from precision_tuner.accuracy.padding import used_positions
from precision_tuner.errors import InputError, suggestion
from precision_tuner.graph.model import Model, Tensors
from precision_tuner.limits import EVERY_OUTPUT, Limits, OutputLimits
from precision_tuner.samples.shapes import format_shape

_DEFAULT_RULES = {"tensor": "tensor_error", "row": "row_error", "slice": "row_error"}


@dataclass(frozen=True)
class Gate:
    outputs: list[str]  # those that are not ignored
    limits: Limits = field(default_factory=Limits)
    decisions: dict[str, Decision] = field(default_factory=dict)
    selections: list[Selection] = field(default_factory=list)
    padded_axes: dict[str, int] = field(default_factory=dict)
    periods: frozenset[int] = frozenset()  # for an input that was made by repeating a sample

    @classmethod
    def for_model(cls, model: Model, limits: Limits) -> "Gate":
        named = [
            *limits.outputs,
            *(name for own in limits.outputs.values() if own.boxes for name in own.boxes.other_outputs),
        ]
        if unknown := [name for name in named if name not in (*model.outputs, EVERY_OUTPUT)]:
            raise InputError(
                f"accuracy.outputs: the model has no output {unknown[0]!r}.{suggestion(unknown[0], model.outputs)}"
                f" Its outputs are {', '.join(model.outputs)}."
            )
        outputs = [name for name in model.outputs if not limits.of(name).ignore]
        if not outputs:
            raise InputError("accuracy.outputs: every output is ignored, so nothing would be checked. Keep one.")
        decisions = {name: decision for name in outputs if (decision := decision_behind(model, name))}
        return cls(outputs, limits, decisions, find_selections(model))

    @property
    def inner_tensors(self) -> list[str]:
        """What the reference must provide beside the outputs."""
        return [name for part in [*self.decisions.values(), *self.selections] for name in part.tensors]

    @property
    def strict(self) -> "Gate":
        """With the default checks on every output that counts, whatever metrics the job sets."""
        return replace(self, limits=self.limits.model_copy(update={"outputs": {}}))

    def check(self, inputs: Tensors, reference: Tensors, actual: Tensors) -> list[Check]:
        checks = {name: self._check_output(name, inputs, reference, actual) for name in self.outputs}
        for selection in self.selections:
            listed = [name for name in selection.outputs if name in checks and not self._is_matched(name)]
            in_order = [check for name in listed for check in checks[name]]
            if not listed or worst(in_order).ratio <= 1 or not actual.keys() >= set(selection.outputs):
                continue
            reordered = selection.reordered(reference, actual, self.limits.tensor_error) or {}
            for name in filter(reordered.__contains__, listed):
                checks[name] = [
                    replace(check, rule=f"{check.rule}_order_free")
                    for check in self._check_output(name, inputs, reference, reordered)
                ]
        return [check for name in self.outputs for check in checks[name]]

    @cached_property
    def _beside_boxes(self) -> set[str]:
        return {
            other for name in self.outputs if (boxes := self.limits.of(name).boxes) for other in boxes.other_outputs
        }

    def _is_matched(self, name: str) -> bool:
        return name in self._beside_boxes or self.limits.of(name).boxes is not None

    def _check_output(self, name: str, inputs: Tensors, reference: Tensors, results: Tensors) -> list[Check]:
        expected, actual, own = reference[name], results.get(name), self.limits.of(name)
        if actual is None:
            return [Check.absolute(name, "shape", 1, "the output is missing")]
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
        used = used_positions(inputs, expected.shape, self.padded_axes[name]) if name in self.padded_axes else None
        if own.metrics:
            return [*checks, *self._chosen_checks(Pair(name, expected, actual, inputs, used), own)]
        if expected.dtype.kind == "f":
            return [*checks, *check_floats(name, expected, actual, self.limits, used, self.periods)]
        decision = self.decisions.get(name)
        return [*checks, *check_integers(name, reference, actual, decision, self.limits.tensor_error, used)]

    def _chosen_checks(self, pair: Pair, own: OutputLimits) -> list[Check]:
        name, expected, actual = pair.name, pair.reference, pair.actual
        stated = {key: getattr(own, key) for key in own.metrics if key in _DEFAULT_RULES.values()}
        checks = [check_finite(name, expected, actual)]
        if checks[0].error:
            return checks
        if expected.ndim and (fills := mask_fills(expected)).any() and (expected.dtype.kind == "f" or stated):
            checks.append(check_fills(name, expected[fills], actual[fills], self.limits.tensor_error))
        if stated:
            found = check_floats(name, expected, actual, self.limits.model_copy(update=stated), pair.used, self.periods)
            checks += [check for check in found if _DEFAULT_RULES.get(check.rule) in stated]
            if own.row_error and not any(check.rule in ("row", "slice") for check in found):  # too few values for those
                checks += [replace(check, rule="row", limit=own.row_error) for check in found if check.rule == "tensor"]
        checks += [metric(pair, own) for metric in dict.fromkeys(METRICS[key] for key in own.metrics if key in METRICS)]
        if own.function:
            checks.append(check_with_function(name, expected, actual, pair.inputs, own))
        return checks
