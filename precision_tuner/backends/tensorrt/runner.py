"""Run and time a serialized engine."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from precision_tuner.backends import timing
from precision_tuner.backends.protocol import EngineLayers, Latency, Memory, Runner
from precision_tuner.backends.tensorrt.inspector import count_layers
from precision_tuner.backends.tensorrt.library import Library, for_input
from precision_tuner.graph.model import Array, Tensors
from precision_tuner.system import cuda

# trt.nptype fails on NumPy 2 in older releases.
_NUMPY_TYPES = {
    "FLOAT": "float32", "HALF": "float16", "BOOL": "bool",
    "INT8": "int8", "UINT8": "uint8", "INT32": "int32", "INT64": "int64",
}  # fmt: skip


class EngineRunner(Runner):
    def __init__(self, library: Library, built: Path, *, is_held_to_half: bool = False) -> None:
        self._library, self._engine_bytes, self._is_held_to_half = library, built.stat().st_size, is_held_to_half
        self._runtime = library.trt.Runtime(library.logger)
        self._engine = self._require(self._runtime.deserialize_cuda_engine(built.read_bytes()), "load the engine")
        context, self._runtime_config = library.create_context(self._engine)
        self._context = self._require(context, "create an execution context")
        names = list(map(self._engine.get_tensor_name, range(self._engine.num_io_tensors)))
        self._dtypes = {name: np.dtype(_NUMPY_TYPES[self._engine.get_tensor_dtype(name).name]) for name in names}
        self._inputs = [name for name in names if self._engine.get_tensor_mode(name).name == "INPUT"]
        self._outputs = {name: _output_holder(library.trt) for name in names if name not in self._inputs}
        self._input_memory: dict[str, cuda.Buffer | Array] = {}
        self._sized_by_data = False

    def run(self, inputs: Tensors, fill: int = cuda.NAN_FILL) -> Tensors:
        self._bind(inputs, fill)
        self._launch()
        cuda.synchronize()
        return {name: held.buffer.read(held.shape, self._dtypes[name]) for name, held in self._outputs.items()}

    def time(self, inputs: Tensors, seconds: float) -> Latency:
        self._bind(inputs)
        if self._library.is_rtx or self._sized_by_data:  # RTX captures its own graph
            return timing.measure(self._launch, seconds, cuda_graph=not self._sized_by_data)
        with timing.captured(self._launch) as replay:
            return timing.measure(replay or self._launch, seconds, cuda_graph=replay is not None)

    def layers(self) -> EngineLayers | None:
        inspector = self._engine.create_engine_inspector()
        inspector.execution_context = self._context  # without its shapes, a dynamic engine shows no types
        try:
            layers = count_layers(inspector.get_engine_information(self._library.trt.LayerInformationFormat.JSON))
        except ValueError:
            return None  # it only explains slow engines, and a quote in a node's name can break it
        return replace(layers, is_held_to_half=self._is_held_to_half)

    def memory(self) -> Memory:
        return Memory(self._engine_bytes, self._library.activation_bytes(self._engine))

    def half_tensors(self) -> frozenset[str]:
        return frozenset(name for name, dtype in self._dtypes.items() if dtype == np.float16)

    def _bind(self, inputs: Tensors, fill: int = cuda.NAN_FILL) -> None:
        context = self._context
        for name in self._inputs:
            array = self._converted(name, for_input(name, inputs))
            if self._engine.get_tensor_location(name).name == "HOST":  # it holds a shape
                self._input_memory[name] = array = array.copy()
                address = array.ctypes.data
            else:
                self._input_memory[name] = buffer = cuda.Buffer.holding(array)
                address = buffer.address
            if tuple(self._engine.get_tensor_shape(name)) != array.shape:
                self._require(context.set_input_shape(name, array.shape), f"set the shape of {name!r}")
            self._require(context.set_tensor_address(name, address), f"bind {name!r}")
        for name, held in self._outputs.items():
            held.shape = tuple(context.get_tensor_shape(name))
            if -1 in held.shape:
                self._sized_by_data = True
                held.buffer, held.fill = cuda.Buffer(0), fill
                self._require(context.set_output_allocator(name, held), f"bind {name!r}")
            else:
                held.buffer = cuda.Buffer(math.prod(held.shape) * self._dtypes[name].itemsize, fill)
                self._require(context.set_tensor_address(name, held.buffer.address), f"bind {name!r}")

    def _converted(self, name: str, array: Array) -> Array:
        """TensorRT 8.6 binds int64 as int32, and every version binds float64 as float32."""
        converted = array.astype(self._dtypes[name], copy=False)
        if array.dtype.kind == "i" and not np.array_equal(converted, array):
            raise RuntimeError(f"{self._library.title} binds {name!r} as {converted.dtype}, too small for its values")
        return converted

    def _launch(self) -> None:
        self._require(self._context.execute_async_v3(cuda.stream()), "run the engine")

    def _require(self, result: Any, action: str) -> Any:
        if result is None or result is False:
            raise RuntimeError(f"{self._library.title} could not {action}: {self._library.problems()}")
        return result


def _output_holder(trt: Any) -> Any:
    """An output's memory and shape. TensorRT sets both itself where they depend on the data."""

    class OutputHolder(trt.IOutputAllocator):  # type: ignore[misc]
        buffer: cuda.Buffer
        fill: int
        shape: tuple[int, ...]

        def __init__(self) -> None:
            trt.IOutputAllocator.__init__(self)

        def reallocate_output(self, name: str, memory: int, size: int, alignment: int) -> int:
            if size > self.buffer.size:
                self.buffer = cuda.Buffer(size, self.fill)
            return self.buffer.address

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shape = tuple(shape)

    return OutputHolder()
