"""A back end with scripted latencies and faults, for testing the search. It says nothing about any real engine."""

import os
import signal
import time
from dataclasses import dataclass, field

from precision_tuner.backends.emulate import EmulateBackend, EmulatedRunner
from precision_tuner.backends.protocol import Environment, Latency

MILLISECONDS = {"fp32": 4.0, "tf32": 2.0, "fp16": 1.0, "bf16": 1.2}
MILLISECONDS_PER_PIN = 0.01


class ScriptedRunner(EmulatedRunner):
    def __init__(self, built, milliseconds):
        super().__init__(built)
        self.milliseconds = milliseconds

    def time(self, inputs):
        return Latency(self.milliseconds, 3 * self.milliseconds, cuda_graph=True)


@dataclass
class ScriptedBackend(EmulateBackend):
    faults: dict = field(default_factory=dict)  # by precision
    lacks: dict = field(default_factory=dict)
    name = "scripted"
    uses_gpu = True

    def start(self):
        return Environment("builder-constraints", {}, "a scripted GPU", self.lacks)

    def build(self, model, plan, profile):
        match self.faults.get(plan.default):
            case "crash":
                os.kill(os.getpid(), signal.SIGSEGV)
            case "hang":
                time.sleep(600)
            case "refuse":
                print("noise on stdout")
                raise RuntimeError("no tactic")
            case "falls back once" if not (marker := model.files.folder / "fell back").exists():
                marker.touch()
                return super().build(model, type(plan)("tf32"), profile).rename(model.files.folder / "tf32.onnx")
        return super().build(model, plan, profile)

    def load(self, built, plan):
        precision = "tf32" if built.stem == "tf32" else plan.default
        milliseconds = MILLISECONDS[precision] + MILLISECONDS_PER_PIN * len(plan.pinned)
        return ScriptedRunner(built, milliseconds)
