"""Run a model in true fp32."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Protocol

from precision_tuner.graph import sessions
from precision_tuner.graph.doubted_shapes import doubted_shapes
from precision_tuner.graph.extract import with_outputs
from precision_tuner.graph.foreign import blamed_node
from precision_tuner.graph.model import Model, Tensors
from precision_tuner.samples.shapes import Profile
from precision_tuner.system import cuda, gpu_lock
from precision_tuner.system.errors import InputError, summary


class Fp32Source(Protocol):
    @property
    def source(self) -> str: ...

    def run(self, inputs: Tensors) -> Tensors: ...

    def close(self) -> None: ...


StandIn = Callable[[Model, list[str], Profile], Fp32Source]  # for a model, more outputs and a range of shapes


def fp32_source(model: Model, extra_outputs: list[str], profile: Profile, stand_in: StandIn | None) -> Fp32Source:
    try:
        return Fp32Runner.with_outputs(model, extra_outputs)
    except InputError as error:
        if (node := blamed_node(model, error.__cause__)) is None:
            raise
        if stand_in is None:
            raise InputError(
                f"ONNX Runtime cannot load the model, whose node {node.name!r} ({node.op_type}) is no standard"
                " operator. If it is a TensorRT plugin, run this with the tensorrt back end on a GPU, adding --plugins"
                " for a library of your own. Otherwise export the model with standard operators."
            ) from error
    return stand_in(model, extra_outputs, profile)


class Fp32Runner:
    """On the CUDA provider with TF32 off for as long as that works, and on the CPU otherwise."""

    def __init__(self, model: Model, *, fold: bool = True) -> None:
        self._model, self._fold = model, fold and not doubted_shapes(model)
        self._session: sessions.Session = None
        with suppress(Exception):
            if cuda.has_gpu() and sessions.has_cuda_provider():
                with gpu_lock.between_timings():
                    self._session = sessions.open_session(model.path, cuda={}, fold=self._fold)
        if self._session is None:
            self._use_cpu()

    @classmethod
    def with_outputs(cls, model: Model, tensors: Iterable[str]) -> "Fp32Runner":
        return cls(with_outputs(model, tensors))

    @property
    def source(self) -> str:
        return f"onnxruntime {sessions.VERSION}, {self.provider}, fp32"

    def close(self) -> None:
        self._session = None

    @property
    def provider(self) -> str:
        return self._session.get_providers()[0]

    def _use_cpu(self) -> None:
        try:
            self._session = sessions.open_session(self._model.path, fold=self._fold)
        except Exception as error:
            reason = summary(error).replace(f"Load model from {self._model.path} failed:", "")
            raise InputError(
                f"ONNX Runtime {sessions.VERSION} cannot load the model, so there is no reference to compare with:"
                f" {reason} Export the model again with standard operators or an older opset, or upgrade ONNX Runtime."
            ) from error

    def run(self, inputs: Tensors) -> Tensors:
        if self.provider == sessions.CUDA:
            with suppress(Exception), gpu_lock.between_timings():
                return sessions.run_session(self._session, inputs)
            self._use_cpu()
        return sessions.run_session(self._session, inputs)
