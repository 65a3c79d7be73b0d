"""The reference for a model with TensorRT plugins, which ONNX Runtime cannot run: its own fp32 engine."""

from collections.abc import Iterable
from pathlib import Path

import onnx

from precision_tuner.backends.protocol import Backend, Runner
from precision_tuner.backends.worker import Worker
from precision_tuner.formats.job import BUILD_SECONDS
from precision_tuner.formats.plan import Plan
from precision_tuner.graph.extract import with_outputs
from precision_tuner.graph.foreign import foreign_results
from precision_tuner.graph.model import Model, Tensors
from precision_tuner.samples.shapes import Profile
from precision_tuner.system.child_process import ChildError
from precision_tuner.system.errors import InputError, MachineError


class Fp32Engine:
    """It also returns the plugins' results."""

    def __init__(self, model: Model, extra_outputs: Iterable[str], profile: Profile, backend: Backend) -> None:
        self._model, self._results = model, foreign_results(model)
        self._worker = Worker(backend)
        try:
            versions = self._worker.environment().versions
            self.source = f"the fp32 engine of {' '.join(next(iter(versions.items())))}"
            exposed = with_outputs(model, [*extra_outputs, *self._results])
            self._built = self._worker.call_in_turn(BUILD_SECONDS, type(backend).build, exposed, Plan("fp32"), profile)
        except ChildError as error:
            self.close()
            raise MachineError(f"The fp32 engine for the reference failed: {error}. Check the plugins.") from error
        except BaseException:
            self.close()
            raise

    def run(self, inputs: Tensors) -> Tensors:
        self._worker.revive()
        results = self._worker.call_in_turn(BUILD_SECONDS, _run, self._built, inputs)
        for name in self._results:
            assumed = onnx.helper.tensor_dtype_to_np_dtype(self._model.types[name])
            if (results[name].dtype.kind == "f") != (assumed.kind == "f"):
                raise InputError(
                    f"A plugin returns {name!r} as {results[name].dtype}, not {assumed}. Declare that type in the"
                    " model's value_info."
                )
        return results

    def close(self) -> None:
        self._worker.close()


_loaded: dict[Path, Runner] = {}  # in the worker


def _run(backend: Backend, built: Path, inputs: Tensors) -> Tensors:
    if built not in _loaded:
        _loaded[built] = backend.load(built, Plan("fp32"))
    return _loaded[built].run(inputs)
