"""Time the work on the graph, which needs no GPU.

python benchmarks/analysis.py FOLDER/NAME.onnx    # the range analysis on the first sample, as AutoCast gets it
python benchmarks/analysis.py 50 500              # each step, on made graphs of so many blocks
"""

import resource
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

from precision_tuner.accuracy.reference import make_reference
from precision_tuner.analysis.findings import Findings
from precision_tuner.analysis.rankings import Rankings
from precision_tuner.formats.limits import Limits
from precision_tuner.graph.load import load_model
from precision_tuner.lowering.typed import typed_graph
from precision_tuner.policies.rules import resolve_rules, rules_for
from precision_tuner.samples.shapes import Profile, settle_profile

WIDTH = 64
BLOCK = """
    square# = Mul(x#, x#)  mean# = ReduceMean<axes=[-1]>(square#)  root# = Sqrt(mean#)  unit# = Div(x#, root#)
    query# = MatMul(unit#, w#)  keys# = Transpose(unit#)  scores# = MatMul(query#, keys#)  odds# = Softmax(scores#)
    mixed# = MatMul(odds#, unit#)  sum# = Add(x#, mixed#)
    centre# = ReduceMean<axes=[-1]>(sum#)  centred# = Sub(sum#, centre#)  power# = Mul(centred#, centred#)
    spread# = ReduceMean<axes=[-1]>(power#)  safe# = Add(spread#, epsilon)  deviation# = Sqrt(safe#)
    normed# = Div(centred#, deviation#)  wide# = MatMul(normed#, w#)  active# = Relu(wide#)  x@ = Add(sum#, active#)
"""


@contextmanager
def timed(step):
    start = time.monotonic()
    yield
    print(f"  {step}: {time.monotonic() - start:.2f} s", flush=True)


def made_graph(blocks, folder):
    """Attention and two norms in each block of 20 nodes, on an input whose squares overflow fp16."""
    body = "".join(BLOCK.replace("#", str(index)).replace("@", str(index + 1)) for index in range(blocks))
    signature = f"(float[32,{WIDTH}] x0) => (float[32,{WIDTH}] x{blocks}) <float epsilon = {{1e-5}}>"
    proto = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 14]> made {signature} {{{body}}}')
    random = np.random.default_rng(0)
    for index in range(blocks):
        weights = random.normal(0, 1 / WIDTH, (WIDTH, WIDTH)).astype(np.float32)
        proto.graph.initializer.append(onnx.numpy_helper.from_array(weights, f"w{index}"))
    onnx.save(proto, folder / "made.onnx")
    return folder / "made.onnx", {"x0": random.normal(0, 100, (32, WIDTH)).astype(np.float32)}


def analyse(path, sample, folder):
    model, samples = load_model(path, folder)[0], {"0": sample}
    reference = make_reference(model, samples, settle_profile(model.inputs, Profile(), samples), Limits())
    findings = Findings.of(model, reference, reference.cases)
    return findings, findings.guards("fp16")


def report(argument, folder):
    if argument.isdigit():
        path, sample = made_graph(int(argument), folder)
    else:
        path, sample = Path(argument), dict(np.load(argument.removesuffix(".onnx") + "-samples/0.npz"))
    with timed("load, reference and range analysis"):
        findings, guards = analyse(path, sample, folder)
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"  {len(findings.model.nodes)} nodes, {len(guards.plan.pinned)} pinned; peak memory {peak_gb:.1f} GB")
    with timed("retype"):
        typed_graph(findings.model, guards.plan)
    with timed("write and resolve the policy's patterns"):
        resolve_rules(rules_for(guards.plan, guards.groups, findings.model), findings.model)
    if argument.isdigit():
        with timed("sensitivity ranking"):
            _ = Rankings(findings.model, [], True, lambda: False).of(findings, "fp16").ranking


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(name)
        with tempfile.TemporaryDirectory() as work:
            report(name, Path(work))
