"""Tiny graphs whose engines show whether a TensorRT does what the tuner relies on."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

from precision_tuner.accuracy.fp32 import Fp32Runner
from precision_tuner.backends.protocol import Backend, Environment
from precision_tuner.backends.worker import Worker
from precision_tuner.formats.plan import Plan
from precision_tuner.graph.load import load_model
from precision_tuner.graph.model import Array, Model
from precision_tuner.health.result import Outcome
from precision_tuner.samples.shapes import Profile
from precision_tuner.system.child_process import ChildError
from precision_tuner.system.errors import InputError

_SIZE = 64
_SECONDS = 120
_PRODUCT = "y = MatMul(x, w)"
_QUANTIZED = Plan("fp16", quantized=frozenset("y"), quantized_ranges=frozenset({("x", 1.0)}))


@dataclass(frozen=True)
class _Question:
    subject: str
    nodes: str  # from `x` and the weights `w` to `y`
    plan: Plan
    largest_error: float
    input_size: float = 1
    weight_size: float = 1
    is_required: bool = True


_QUESTIONS = (
    _Question("fp32", _PRODUCT, Plan("fp32"), 1e-5),
    _Question("fp16", _PRODUCT, Plan("fp16"), 0.01),
    # The square is beyond fp16.
    _Question(
        "pins", "h = MatMul(x, w)  s = Mul(h, h)  r = Sqrt(s)  y = Neg(r)", Plan("fp16", frozenset("sr")), 0.01, 300
    ),
    # The weights are zero in fp16. Where they are narrowed, the gate still rejects what that harms.
    _Question(
        "a lone fp32 product",
        "a = Relu(x)  h = MatMul(a, w)  y = Tanh(h)",
        Plan("fp16", frozenset("h")),
        0.01,
        input_size=3e4,
        weight_size=2e-8,
        is_required=False,
    ),
    _Question("bf16", _PRODUCT, Plan("bf16"), 0.03),
    _Question("int8", _PRODUCT, _QUANTIZED, 0.03),
    _Question("fp8", _PRODUCT, replace(_QUANTIZED, byte_type="fp8"), 0.1),
)


def trial_builds(backend: Backend, folder: Path) -> tuple[Environment, list[Outcome]]:
    with closing(Worker(backend)) as worker:
        environment = worker.environment()
        return environment, list(_outcomes(worker, environment, folder))


def _outcomes(worker: Worker, environment: Environment, folder: Path) -> Iterator[Outcome]:
    for question in _QUESTIONS:
        if reason := environment.lacks.get(question.subject):
            yield Outcome(question.subject, "absent", reason)
            continue
        model, values = _made(question, folder)
        expected = Fp32Runner(model).run({"x": values})["y"]
        try:
            worker.revive()
            error = np.linalg.norm(worker.call_in_turn(_SECONDS, _run, model, question.plan, values) - expected)
        except (ChildError, InputError) as problem:
            yield Outcome(question.subject, "fails", str(problem))
            continue
        if (error := error / np.linalg.norm(expected)) <= question.largest_error:
            yield Outcome(question.subject, "works", f"its error is {error:.1e}")
        elif question.is_required:
            yield Outcome(question.subject, "fails", f"its error is {error:.1e}, over {question.largest_error:g}")
        else:
            yield Outcome(question.subject, "narrowed", "its weights become fp16, so such a pin may not help")


def _made(question: _Question, folder: Path) -> tuple[Model, Array]:
    values, weights = np.random.default_rng(0).uniform(-1, 1, (2, _SIZE, _SIZE)).astype(np.float32)
    ends = f"(float[{_SIZE},{_SIZE}] x) => (float[{_SIZE},{_SIZE}] y)"
    proto = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> check {ends} {{ {question.nodes} }}')
    proto.graph.initializer.append(onnx.numpy_helper.from_array(weights * np.float32(question.weight_size), "w"))
    for node in proto.graph.node:
        node.name = node.output[0]
    onnx.save(proto, path := folder / "check.onnx")
    return load_model(path, folder)[0], values * np.float32(question.input_size)


def _run(backend: Backend, model: Model, plan: Plan, values: Array) -> Array:
    return backend.load(backend.build(model, plan, Profile()), plan).run({"x": values})["y"]
