"""Run a model in true fp32."""

from contextlib import suppress

from precision_tuner import cuda, runtime
from precision_tuner.errors import InputError, summary
from precision_tuner.graph.model import Model, Tensors


class Fp32Runner:
    """On the CUDA provider with TF32 off for as long as that works, and on the CPU otherwise."""

    def __init__(self, model: Model, *, fold: bool = True) -> None:
        self._model, self._fold = model, fold
        self._session: runtime.Session = None
        with suppress(Exception):
            if cuda.has_gpu() and runtime.has_cuda_provider():
                self._session = runtime.open_session(model.path, cuda={}, fold=fold)
        if self._session is None:
            self._use_cpu()

    @property
    def provider(self) -> str:
        return self._session.get_providers()[0]

    def _use_cpu(self) -> None:
        try:
            self._session = runtime.open_session(self._model.path, fold=self._fold)
        except Exception as error:
            reason = summary(error).replace(f"Load model from {self._model.path} failed:", "")
            raise InputError(
                f"ONNX Runtime {runtime.VERSION} cannot load the model, so there is no reference to compare with:"
                f" {reason} Export the model again with standard operators, or upgrade ONNX Runtime."
            ) from error

    def run(self, inputs: Tensors) -> Tensors:
        if self.provider == runtime.CUDA:
            with suppress(Exception):
                return runtime.run_session(self._session, inputs)
            self._use_cpu()
        return runtime.run_session(self._session, inputs)
