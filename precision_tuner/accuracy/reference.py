"""Make the reference: the fp32 answer to each sample, and to the ends of the shape range."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import closing, suppress
from dataclasses import replace

import numpy as np

from precision_tuner.accuracy.cases import Case, PluginFreeReference, Reference, Role
from precision_tuner.accuracy.checks import worst
from precision_tuner.accuracy.fp32 import Fp32Runner, Fp32Source, StandIn, fp32_source
from precision_tuner.accuracy.gate import Gate
from precision_tuner.accuracy.padding import find_padded_axes
from precision_tuner.accuracy.rollout import roll_out
from precision_tuner.accuracy.transcripts import DecoderTranscriber, Transcriber
from precision_tuner.accuracy.usable import require_usable_metrics
from precision_tuner.formats.limits import Limits
from precision_tuner.graph.attention import watching_for_blind_rows
from precision_tuner.graph.decoder import Decoder
from precision_tuner.graph.foreign import without_foreign_nodes
from precision_tuner.graph.model import Model, Tensors, all_nodes
from precision_tuner.samples.probes import make_probes
from precision_tuner.samples.shapes import Profile, format_shape, resized, settle_profile, shapes_of, shapes_or_values
from precision_tuner.system.errors import InputError, summary

_HOLD_BACK_EVERY = 4
_RANDOM_OPS = ("Bernoulli", "Dropout", "Multinomial", "Random")


def make_reference(
    model: Model,
    samples: dict[str, Tensors],
    stated: Profile,
    limits: Limits,
    stand_in: StandIn | None = None,
    truths: dict[str, Tensors] | None = None,
    transcriber: Transcriber | None = None,
) -> Reference:
    """`stand_in` replaces ONNX Runtime where that cannot load the model. `truths` are those of `Samples`."""
    gate = Gate.for_model(model, limits)
    profile = settle_profile(model.inputs, stated, samples)
    watched, has_blind_rows = watching_for_blind_rows(model)
    with closing(fp32_source(watched, gate.inner_tensors, profile, stand_in)) as runner:
        maker = _CaseMaker(model, gate, runner, has_blind_rows, transcriber)
        cases = maker.from_samples(samples, truths or {})
        if maker.steps:
            profile = settle_profile(model.inputs, stated, samples | maker.steps)
        cases += maker.at_range_ends(profile)
        cases += maker.probes(make_probes(model, next(iter(samples.values())), limits.waive))
        gate = replace(gate, padded_axes=find_padded_axes(runner.run, samples.values(), model.outputs))
        gate = gate.calibrated(lambda: (case.load() for case in cases if case.role in ("search", "held back")))
        plugin_free = None if isinstance(runner, Fp32Runner) else _without_plugins(model, gate, cases)
        require_usable_metrics(gate, [case for case in cases if case.role != "probe"])
        timed = maker.by_shapes[_key(profile.as_trtexec_takes_it()["opt"])]
        return Reference(gate, cases, timed, runner.source, profile, maker.decoder, plugin_free, transcriber)


class _CaseMaker:
    def __init__(
        self,
        model: Model,
        gate: Gate,
        runner: Fp32Source,
        has_blind_rows: Callable[[Tensors], bool],
        transcriber: Transcriber | None,
    ) -> None:
        self._model, self._gate, self._runner, self._has_blind_rows = model, gate, runner, has_blind_rows
        self._transcriber = transcriber
        self.decoder = Decoder.of(model) if gate.limits.rollout or isinstance(transcriber, DecoderTranscriber) else None
        self.by_shapes: dict[Hashable, Case] = {}
        self.steps: dict[str, Tensors] = {}  # of the rollouts, for their shapes
        # Of all inputs that the search may see, and of those with an empty tensor, which may switch a branch too.
        self._largest: dict[bool, Tensors] = {False: {}, True: {}}
        random = [node for node in all_nodes(model.proto) if node.op_type.startswith(_RANDOM_OPS)]
        self._random_nodes = [node for node in random if node.op_type != "Dropout" or len(node.input) > 2]

    def from_samples(self, samples: dict[str, Tensors], truths: dict[str, Tensors]) -> list[Case]:
        cases = []
        for position, (name, inputs) in enumerate(samples.items(), 1):
            role: Role = "search" if position % _HOLD_BACK_EVERY else "held back"
            remedy = "Give --data valid inputs, or correct --opt-shapes."
            case = self.case(f"sample {name}", role, inputs, remedy, truths.get(name, {}))
            for one in self._with_rollout(case):
                inputs = one.inputs if one.is_last_step else inputs
                self.by_shapes.setdefault(_key(shapes_or_values(self._model.inputs, inputs)), one)
                for is_empty in {False, any(not array.size for array in inputs.values())} if role == "search" else ():
                    self._largest[is_empty] = max(self._largest[is_empty] or inputs, inputs, key=_size)
                cases.append(one)
        if not any(case.load()[1][output].size for case in cases for output in self._gate.outputs):
            raise InputError("Every output is empty on every sample, so nothing could be compared. Give other samples.")
        return cases

    def _with_rollout(self, case: Case) -> list[Case]:
        """Its last step is a case too, so that the analysis sees a long cache."""
        if self.decoder is None:
            return [case]
        limits, count = self._gate.limits, self._steps_from(case)
        made, inputs = roll_out(self.decoder, self._runner.run, case.inputs, count, case.name)
        name = case.name.removeprefix("sample ")
        self.steps |= {f"{name} at step {index}": one for index, one in enumerate(made.steps[1:], 2)}
        if limits.rollout:
            np.save(logits := self._model.files.new_file(".npy"), made.logits)
            case = replace(case, rollout=logits)
        last = self.case(f"step {count} after {case.name}", case.role, inputs, "Use fewer steps.")
        return [case, replace(last, is_last_step=True)]

    def _steps_from(self, case: Case) -> int:
        """The range of shapes must hold the longest transcript that an engine may give, so one goes that far."""
        if rollout := self._gate.limits.rollout:
            return rollout.steps
        assert self._transcriber is not None
        most = self._transcriber.limits.max_tokens
        return min(most, 2 + max(len(one.tokens) for one in case.transcripts)) if self.steps else most

    def at_range_ends(self, profile: Profile) -> Iterator[Case]:
        for (part, shapes), ends in zip(profile.parts().items(), profile.as_trtexec_takes_it().values(), strict=True):
            if _key(ends) in self.by_shapes:
                continue
            source = self._largest[any(0 in shape for shape in shapes.values())] or self._largest[False]
            values = {name: np.array(ends[name], source[name].dtype).reshape(shapes[name]) for name in profile.values}
            remedy = f"Set --{part}-shapes to shapes that the model takes, or add a sample of these shapes."
            case = self.case(f"the {part} shapes", "range end", resized(source, shapes) | values, remedy)
            yield self.by_shapes.setdefault(_key(ends), case)

    def probes(self, inputs_by_name: dict[str, Tensors]) -> Iterator[Case]:
        """Those on which fp32 gives finite results."""
        for name, inputs in inputs_by_name.items():
            with suppress(InputError):
                results = (case := self.case(name, "probe", inputs, "")).load()[1]
                outputs = map(results.__getitem__, self._gate.outputs)
                if not any(np.isnan(values).any() or np.isposinf(values).any() for values in outputs):
                    yield case

    def case(self, name: str, role: Role, inputs: Tensors, remedy: str, truths: Tensors | None = None) -> Case:
        """Only a sample has `truths`."""
        try:
            results = self._runner.run(inputs)
        except InputError:
            raise
        except Exception as error:
            shapes = ", ".join(f"{key}:{format_shape(shape)}" for key, shape in shapes_of(inputs).items())
            raise InputError(f"The model fails in fp32 on {name} ({shapes}): {summary(error)} {remedy}") from error
        for output in self._gate.outputs:
            values = results[output]
            if not self._gate.limits.expect_nan and values.dtype.kind == "f" and np.isnan(values).any():
                raise InputError(
                    f"Output {output!r} holds NaN even in fp32 on {name}, so precision is not the cause. {remedy}"
                    " If NaN is right there, set `accuracy: {expect_nan: true}` in a job file."
                )
        if self._random_nodes:
            self._require_repeatable(inputs, results)
        labels = {key: array for key, array in (truths or {}).items() if key not in inputs}
        unread = self._gate.unread(self._model.outputs) if isinstance(self._runner, Fp32Runner) else ()
        kept = {key: array for key, array in results.items() if key not in unread}
        case = Case.saved(name, role, self._model, inputs, kept | labels)
        if self._transcriber and truths is not None:
            exact = {key: truths.get(key, array) for key, array in inputs.items()}
            first = results if truths.keys().isdisjoint(inputs) else self._runner.run(exact)
            case = replace(case, transcripts=self._transcriber.transcripts(exact, first, self._runner.run))
        return replace(case, has_blind_rows=self._has_blind_rows(results))

    def _require_repeatable(self, inputs: Tensors, results: Tensors) -> None:
        check, node = worst(self._gate.check(inputs, results, self._runner.run(inputs))), self._random_nodes[0]
        if not check.passes:
            others = " Or ignore that output under accuracy.outputs." * (len(self._gate.outputs) > 1)
            raise InputError(
                f"Output {check.output!r} differs from run to run, since node {node.name!r} ({node.op_type}) draws"
                " random numbers. Export the model with the noise as an input or, if an input scales the noise, make"
                f" that zero in the samples.{others}"
            )


def _without_plugins(model: Model, gate: Gate, cases: list[Case]) -> PluginFreeReference:
    part, fed = without_foreign_nodes(model, cases[0].load()[1])
    limits = Limits(tensor_error=gate.limits.tensor_error, row_error=gate.limits.row_error)
    operands = [name for name in part.outputs if name not in model.outputs]
    own = replace(gate, outputs=[*gate.outputs, *operands], limits=limits)
    runner, cut_cases = Fp32Runner.with_outputs(part, gate.inner_tensors), {}
    for case in cases:
        inputs, results = case.load()
        inputs |= {name: results[result].astype(part.inputs[name].dtype) for result, name in fed.items()}
        saved = Case.saved(case.name, case.role, model, inputs, runner.run(inputs))
        cut_cases[case.name] = replace(case, file=saved.file)
    return PluginFreeReference(part, own, cut_cases)


def _key(shapes: dict[str, tuple[int, ...]]) -> Hashable:
    return frozenset(shapes.items())


def _size(inputs: Tensors) -> int:
    return sum(array.size for array in inputs.values())
