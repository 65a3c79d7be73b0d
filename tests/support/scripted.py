"""A back end with scripted latencies and faults, for testing the search. It says nothing about any real engine."""

import os
import signal
import time
from dataclasses import dataclass, field, replace

import numpy as np
import onnx

from precision_tuner.backends.emulate import EmulateBackend, EmulatedRunner
from precision_tuner.backends.protocol import EngineLayers, Environment, Latency, Memory
from precision_tuner.formats.plan import Plan
from precision_tuner.graph.surgery import Surgery

MILLISECONDS = {"fp32": 4.0, "tf32": 2.0, "fp16": 1.0, "bf16": 1.2}
MILLISECONDS_PER_PIN = 0.01


class ScriptedRunner(EmulatedRunner):
    def __init__(self, built, milliseconds, is_half):
        super().__init__(built)
        self.milliseconds, self.is_half, self.sizes = milliseconds, is_half, None

    def memory(self):
        return self.sizes

    def half_tensors(self):
        ends = [*self._session.get_inputs(), *self._session.get_outputs()]
        return frozenset(one.name for one in ends if one.type == "tensor(float16)")

    def time(self, inputs, seconds):
        return Latency(self.milliseconds, 3 * self.milliseconds, cuda_graph=True)

    def layers(self):
        return EngineLayers(total=3, reduced=int(self.is_half))


@dataclass
class ScriptedBackend(EmulateBackend):
    faults: dict = field(default_factory=dict)  # by precision, or for "pinned" or "plain" plans
    lacks: dict = field(default_factory=dict)
    cliff: str | None = None  # a node whose pin sends the whole engine back to TF32
    broken: str | None = None  # a node that has only bf16's digits unless it is pinned, which emulation cannot know
    lowering: str = "builder-constraints"
    sums_in_half: bool = False
    name = "scripted"
    uses_gpu = True

    def start(self):
        return Environment(self.lowering, {}, "a scripted GPU", self.lacks)

    def build(self, model, plan, profile):
        plan = replace(plan, allow_tf32=False) if "tf32" in self.lacks else plan
        falls_back = self.cliff in plan.pinned
        match self.faults.get(plan.default) or self.faults.get("pinned" if plan.pinned else "plain"):
            case "crash":
                os.kill(os.getpid(), signal.SIGSEGV)
            case "hang":
                time.sleep(600)
            case "refuse":
                print("noise on stdout")
                raise RuntimeError("no tactic")
            case "falls back once" if not (marker := model.files.folder / "fell back").exists():
                marker.touch()
                falls_back = True
            case "wrong":
                return super().build(model, Plan("bf16"), profile)
        if falls_back:
            built = super().build(model, Plan("tf32"), profile)
            return built.rename(built.with_suffix(".tf32"))
        return super().build(model, replace(plan, in_bf16=plan.in_bf16 | {self.broken} - {None}), profile)

    def load(self, built, plan):
        plan = Plan("tf32") if built.suffix == ".tf32" else plan
        milliseconds = MILLISECONDS[plan.default] + MILLISECONDS_PER_PIN * len(plan.pinned)
        return ScriptedRunner(built, milliseconds, plan.is_half)


@dataclass
class ScriptedTensorRT(ScriptedBackend):
    """Its engines are files that stand on their own, so that they can be kept and loaded elsewhere."""

    gpu: str = "a scripted GPU"
    version: str = "8.6.0"
    slowdown: float = 1
    megabytes: dict = field(default_factory=dict)  # of the activations, by precision
    name = "tensorrt"
    builds_engines = True

    def start(self):
        return Environment(self.lowering, {"tensorrt": self.version}, self.gpu, self.lacks)

    def build(self, model, plan, profile):
        graph, engine = onnx.load(super().build(model, plan, profile)), model.files.new_file(".engine")
        graph.doc_string = engine.name  # no two builds are the same
        engine.write_bytes(graph.SerializeToString())
        return engine

    def load(self, built, plan):
        runner = super().load(built, plan)
        runner.milliseconds *= self.slowdown
        runner.sizes = Memory(10**7, self.megabytes.get(plan.default, 10) * 10**6)
        return runner


@dataclass
class SlowWithout(ScriptedTensorRT):
    """An engine takes twice as long unless its plan has the rewrite with this policy key."""

    rewrite: str = ""

    def load(self, built, plan):
        self.slowdown = 1 if plan.edits(self.rewrite) else 2
        return super().load(built, plan)


@dataclass
class HiddenFaults(ScriptedBackend):
    """In half precision, some nodes give results that are off by a factor unless they are pinned."""

    factors: dict = field(default_factory=dict)  # by node
    hides_from_taps: bool = False  # as a fault of a fusion that an extra output prevents

    def build(self, model, plan, profile):
        surgery = Surgery(model)
        for name, factor in self.factors.items():
            is_hidden = name not in surgery.nodes or (plan.taps and self.hides_from_taps)
            if plan.precision_of(name) != "fp32" and not is_hidden:
                surgery.add_after(surgery.nodes[name], "Mul", surgery.constant("fault", factor))
        return super().build(surgery.finish(), plan, profile)


class FaultyRunner(ScriptedRunner):
    def __init__(self, built, fault):
        super().__init__(built, 1.0, is_half=True)
        self.fault, self.noise = fault, np.random.default_rng(0)

    def run(self, inputs, fill=0):
        results = super().run(inputs)
        name, values = next(iter(results.items()), (None, None))
        sizes = [len(array) for array in inputs.values() if array.ndim]
        if self.fault == "unstable when an input is empty" and any(not array.size for array in inputs.values()):
            results[name] = (values * self.noise.uniform(0, 2)).astype(values.dtype)
        elif self.fault == "leaves the last value unwritten":
            values.reshape(-1)[-1:].view(np.uint8)[:] = fill
        elif self.fault == "wrong at batch 1" and sizes[0] == 1:
            results[name] = -values
        elif self.fault == "stops at batch 16" and sizes[0] == 16:
            raise RuntimeError("an illegal memory access")
        elif self.fault == "wrong on zeros" and not any(array.any() for array in inputs.values()):
            results[name] = values + 1000
        elif self.fault == "always wrong" or (self.fault == "wrong at size 24x32" and values.shape[2:] == (24, 32)):
            results[name] = -values
        elif self.fault == "corrupts its own cache" and inputs["past.0.key"].shape[2]:
            results["present.0.key"][:, :, -1] *= -1
        return results


@dataclass
class FaultyTensorRT(ScriptedTensorRT):
    """With the faults of a compiler, in the precisions `only`, and two plugins."""

    fault: str | None = None
    only: tuple = ("fp32", "tf32", "fp16", "bf16")

    def build(self, model, plan, profile):
        proto = onnx.ModelProto.FromString(model.proto.SerializeToString())
        for node in proto.graph.node:
            if node.op_type == "Doubler":
                node.op_type, node.domain = "Add", ""
                node.input.append(node.input[0])
            elif node.op_type == "Selector_TRT":
                node.op_type, node.domain = "TopK", ""
            elif self.fault == "fuses MatMul, Add and Sqrt wrongly" and plan.default in self.only:
                chain = model.upstream(node.input[:1], lambda step: step.op_type in ("Add", "MatMul"))[:2]
                is_fused = [step.op_type for step in chain] == ["Add", "MatMul"] and node.op_type == "Sqrt"
                if is_fused and not any(step.output[0] in model.outputs for step in chain):
                    node.op_type = "Identity"
        return super().build(type(model)(proto, model.files), plan, profile)

    def load(self, built, plan):
        return FaultyRunner(built, self.fault if plan.default in self.only else None)
