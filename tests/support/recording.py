"""Digests of the plans and lowered graphs of a model, which a change of structure must leave as they are.

python tests/support/recording.py            # record the small test graphs again
python tests/support/recording.py MODELS     # record the models that benchmarks/make_models.py wrote there
"""

import hashlib
import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import field_faults
import graphs
import kinds
import numpy as np
import onnx

from precision_tuner import InputError
from precision_tuner.accuracy.reference import make_reference
from precision_tuner.analysis.findings import Findings
from precision_tuner.exports.trtexec import trtexec_options
from precision_tuner.formats.limits import Limits
from precision_tuner.formats.plan import Plan
from precision_tuner.graph.load import load_model
from precision_tuner.lowering.constrained import constrained_graph
from precision_tuner.lowering.emulated import emulated_graph
from precision_tuner.lowering.quantization import quantizable_inputs
from precision_tuner.lowering.switched import switched_graph
from precision_tuner.lowering.typed import typed_graph
from precision_tuner.rewrites.fp32_sums import FP32_SUMS
from precision_tuner.samples.shapes import Profile

FIXTURES = Path(__file__).parents[1] / "fixtures"
SMALL_RECORD, BENCHMARK_RECORD = FIXTURES / "lowered-small.json", FIXTURES / "lowered-benchmarks.json"
SMALL_GRAPHS = {
    name: example
    for name, example in (vars(graphs) | graphs.FAULTS | kinds.KINDS | vars(field_faults)).items()
    if isinstance(example, graphs.Example)
}
ANY_SHAPES = Profile()


def digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:8]


def computation(lowered, named=(), pinned=()):
    """A digest of what a graph computes. Order, Identity nodes and all names but those in `named` do not count."""

    def of_values(tensor, chunks):
        return digest(tensor.data_type, *tensor.dims, f"{sum(np.abs(one).sum(dtype=float) for one in chunks):.4g}")

    def of_graph(graph, outer, depth):
        known = outer | {value.name: digest(depth, index) for index, value in enumerate(graph.input)}
        for tensor in graph.initializer:
            chunks = [onnx.numpy_helper.to_array(tensor)] if depth else lowered.chunks(tensor.name)
            known[tensor.name] = of_values(tensor, chunks)
        for node in graph.node:
            attributes = {
                entry.name: of_graph(entry.g, known, depth + 1) if entry.HasField("g") else of_attribute(entry)
                for entry in node.attribute
            }
            inputs, marks = (
                [known[name] for name in node.input],
                (node.name in named and node.name, node.name in pinned),
            )
            own = digest(node.op_type, sorted(attributes.items()), inputs, marks)
            for index, name in enumerate(node.output):
                known[name] = inputs[0] if node.op_type == "Identity" else name and digest(own, index)
        return digest([known[value.name] for value in graph.output])

    def of_attribute(entry):
        value = onnx.helper.get_attribute_value(entry)
        return of_values(value, [onnx.numpy_helper.to_array(value)]) if entry.HasField("t") else value

    return digest(of_graph(lowered.proto.graph, {"": ""}, 0), lowered.opset)


def plans_for(findings):
    model, guarded = findings.model, findings.guards("fp16").plan
    quantized = {name: tensor for name, tensor in quantizable_inputs(model).items() if name not in guarded.pinned}
    every_third = frozenset(list(model.float_nodes)[::3])
    return {
        "tf32": Plan("tf32"),
        "plain": Plan("fp16", allow_tf32=True),
        "fp16": guarded,
        "bf16": findings.guards("bf16").plan,
        "pins": replace(guarded, pinned=guarded.pinned | every_third, also_half=guarded.also_half - every_third),
        "sums": replace(guarded, rewrites=guarded.rewrites | FP32_SUMS.on(set(FP32_SUMS.find(model)) - guarded.pinned)),
        "int8": replace(
            guarded,
            quantized=frozenset(quantized),
            quantized_ranges=frozenset((one, 4.0) for one in quantized.values()),
        ),
    }


def lowerings(findings, plan):
    model = findings.model

    def constrained():
        graph, lowered_plan = constrained_graph(model, plan)
        return computation(graph, model.nodes, lowered_plan.pinned)

    def switched():
        """As the search uses it: for one source of error at a time."""
        own = replace(plan, default="fp32" if plan.quantized else plan.default, allow_tf32=False)
        regions = findings.regions.within(plan.quantized or model.nodes.keys() - plan.pinned)
        drifts = dict.fromkeys(FP32_SUMS.find(model), 0.5)
        return computation(switched_graph(model, own, regions, drifts).model)

    def trtexec():
        """How many layers it names in each precision."""
        options = "".join(trtexec_options(model, plan, ANY_SHAPES, 10, weak=True)[1])
        return "+".join(str(options.count(f":{precision}")) for precision in ("fp32", plan.default))

    return {
        "plan": plan.fingerprint,
        "typed": lambda: computation(typed_graph(model, plan), model.nodes),
        "emulated": lambda: computation(emulated_graph(model, plan)),
        "constrained": constrained,
        "trtexec": trtexec,
    } | ({} if FP32_SUMS.targets(plan) else {"switched": switched})


def record(path, samples):
    with tempfile.TemporaryDirectory() as folder:
        model = load_model(path, Path(folder))[0]
        samples = {str(index): {k: np.asarray(v) for k, v in one.items()} for index, one in enumerate(samples)}
        reference = make_reference(model, samples, ANY_SHAPES, Limits())
        findings = Findings.of(model, reference, reference.cases)
        first_names = {plan: name for name, plan in reversed(plans_for(findings).items())}
        return {"graph": model.fingerprint} | {
            name: " ".join(f"{kind}={attempt(lower)}" for kind, lower in lowerings(findings, plan).items())
            for plan, name in first_names.items()
        }


def attempt(lower):
    try:
        return lower()
    except InputError:
        return "refused"


def record_small(name, folder):
    return record(SMALL_GRAPHS[name].save(folder)[0], SMALL_GRAPHS[name].samples(2))


def record_benchmark(path):
    return record(path, [dict(np.load(path.with_name(f"{path.stem}-samples") / "0.npz"))])


if __name__ == "__main__":
    if sys.argv[1:]:
        file, found = BENCHMARK_RECORD, {one.stem: record_benchmark(one) for one in Path(sys.argv[1]).glob("*.onnx")}
    else:
        with tempfile.TemporaryDirectory() as scratch:
            file, found = SMALL_RECORD, {name: record_small(name, Path(scratch)) for name in SMALL_GRAPHS}
    file.write_text(json.dumps(found, indent=1, sort_keys=True) + "\n")
