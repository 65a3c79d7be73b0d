"""The accuracy gate: every output of one sample against the reference."""

from dataclasses import dataclass, field, replace

from precision_tuner.accuracy.agreement import check_top1
from precision_tuner.accuracy.checks import Check, worst
from precision_tuner.accuracy.decisions import Decision, check_integers, decision_behind
from precision_tuner.accuracy.floats import check_finite, check_floats
from precision_tuner.accuracy.ordering import Selection, find_selections
from precision_tuner.accuracy.padding import used_positions
from precision_tuner.errors import InputError, suggestion
from precision_tuner.graph.model import Array, Model, Tensors
from precision_tuner.job import Limits
from precision_tuner.samples.shapes import format_shape


@dataclass(frozen=True)
class Gate:
    outputs: list[str]
    limits: Limits = field(default_factory=Limits)
    decisions: dict[str, Decision] = field(default_factory=dict)
    selections: list[Selection] = field(default_factory=list)
    padded_axes: dict[str, int] = field(default_factory=dict)
    periods: frozenset[int] = frozenset()  # for an input that was made by repeating a sample

    @classmethod
    def for_model(cls, model: Model, limits: Limits) -> "Gate":
        for name in limits.outputs.keys() - set(model.outputs):
            raise InputError(
                f"accuracy.outputs: the model has no output {name!r}.{suggestion(name, model.outputs)}"
                f" Its outputs are {', '.join(model.outputs)}."
            )
        decisions = {name: decision for name in model.outputs if (decision := decision_behind(model, name))}
        return cls(model.outputs, limits, decisions, find_selections(model))

    @property
    def inner_tensors(self) -> list[str]:
        """What the reference must provide beside the outputs."""
        return [name for part in [*self.decisions.values(), *self.selections] for name in part.tensors]

    @property
    def strict(self) -> "Gate":
        """With every float output judged by its values, whatever the job sets for it."""
        return replace(self, limits=self.limits.model_copy(update={"outputs": {}}))

    def require_scores(self, reference: Tensors) -> None:
        """Top-1 agreement on anything but a row of scores would pass every engine."""
        for name in self.limits.outputs:
            if reference[name].dtype.kind != "f" or reference[name].shape[-1:] in ((), (1,)):
                raise InputError(
                    f"accuracy.outputs: top1_agreement needs several float scores along the last axis, and {name!r} is"
                    f" {reference[name].dtype} of shape {format_shape(reference[name].shape)}. Remove its entry."
                )

    def check(self, inputs: Tensors, reference: Tensors, actual: Tensors) -> list[Check]:
        checks = {name: self._check_output(name, inputs, reference, actual.get(name)) for name in self.outputs}
        for selection in self.selections:
            in_order = worst(check for name in selection.outputs for check in checks[name])
            if in_order.ratio <= 1 or not actual.keys() >= set(selection.outputs):
                continue
            for name, array in (selection.reordered(reference, actual, self.limits.tensor_error) or {}).items():
                checks[name] = [
                    replace(check, rule=f"{check.rule}_order_free")
                    for check in self._check_output(name, inputs, reference, array)
                ]
        return [check for name in self.outputs for check in checks[name]]

    def _check_output(self, name: str, inputs: Tensors, reference: Tensors, actual: Array | None) -> list[Check]:
        expected = reference[name]
        if actual is None:
            return [Check.absolute(name, "shape", 1, "the output is missing")]
        finding = f"shape {format_shape(actual.shape)} instead of {format_shape(expected.shape)}"
        shape = Check.absolute(name, "shape", int(actual.shape != expected.shape), finding)
        if shape.error or expected.size == 0:
            return [shape]
        used = used_positions(inputs, expected.shape, self.padded_axes[name]) if name in self.padded_axes else None
        if name in self.limits.outputs:
            top1 = check_top1(name, expected, actual, self.limits.outputs[name].top1_agreement, used)
            return [shape, check_finite(name, expected, actual), top1]
        if expected.dtype.kind == "f":
            return [shape, *check_floats(name, expected, actual, self.limits, used, self.periods)]
        return [
            shape,
            *check_integers(name, reference, actual, self.decisions.get(name), self.limits.tensor_error, used),
        ]
