"""Rounding emulation on the CPU. It predicts errors, somewhat optimistically, and knows nothing of speed."""

from pathlib import Path
from typing import ClassVar

from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

from precision_tuner.backends.protocol import Environment
from precision_tuner.formats.plan import Plan, Precision
from precision_tuner.graph import sessions
from precision_tuner.graph.model import Model, Tensors
from precision_tuner.lowering.typed import emulated_graph
from precision_tuner.samples.shapes import Profile


class EmulatedRunner:
    def __init__(self, built: Path) -> None:
        self._session = sessions.open_session(built)

    def run(self, inputs: Tensors, fill: int = 0) -> Tensors:
        try:
            return sessions.run_session(self._session, inputs)
        except (Fail, InvalidArgument):  # rounding broke it, as with an index that leaves its table
            return {}

    def time(self, inputs: Tensors, seconds: float) -> None:
        return None

    def layers(self) -> None:
        return None


class EmulateBackend:
    name: ClassVar[str] = "emulate"
    uses_gpu: ClassVar[bool] = False
    builds_engines: ClassVar[bool] = False
    runs_int8: ClassVar[bool] = True
    sums_in_half: ClassVar[bool] = False

    def start(self) -> Environment:
        return Environment("emulation", {"onnxruntime": sessions.VERSION})

    def prepare_to_build(self) -> None:
        pass

    def nodes_without_kernel(self, model: Model, precision: Precision) -> frozenset[str]:
        return frozenset()

    def build(self, model: Model, plan: Plan, profile: Profile) -> Path:
        return emulated_graph(model, plan).path

    def load(self, built: Path, plan: Plan) -> EmulatedRunner:
        return EmulatedRunner(built)
