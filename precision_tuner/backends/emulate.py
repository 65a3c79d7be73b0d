"""Rounding emulation on the CPU. It predicts errors, somewhat optimistically, and knows nothing of speed."""

from pathlib import Path

from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

from precision_tuner.backends.protocol import Backend, Environment, Runner
from precision_tuner.formats.plan import Plan
from precision_tuner.graph import sessions
from precision_tuner.graph.model import Model, Tensors
from precision_tuner.lowering.emulated import emulated_graph
from precision_tuner.samples.shapes import Profile


class EmulatedRunner(Runner):
    def __init__(self, built: Path) -> None:
        self._session = sessions.open_session(built, fold=False)

    def run(self, inputs: Tensors, fill: int = 0) -> Tensors:
        try:
            return sessions.run_session(self._session, inputs)
        except (Fail, InvalidArgument):  # rounding broke it, as with an index that leaves its table
            return {}


class EmulateBackend(Backend):
    name = "emulate"
    uses_gpu = False

    def start(self) -> Environment:
        return Environment("emulation", {"onnxruntime": sessions.VERSION})

    def build(self, model: Model, plan: Plan, profile: Profile) -> Path:
        return emulated_graph(model, plan).path

    def load(self, built: Path, plan: Plan) -> EmulatedRunner:
        return EmulatedRunner(built)
