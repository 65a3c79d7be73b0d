"""How each peer is run. As a program, this is the check that Polygraphy calls on each engine.

python benchmarks/peers.py REFERENCE.pickle ENGINE
"""

import json
import pickle
import subprocess
import sys
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from threading import Lock

from tables import REBUILD, TUNER

from precision_tuner.accuracy.checks import worst
from precision_tuner.accuracy.reference import make_reference
from precision_tuner.backends.tensorrt import TensorRTBackend
from precision_tuner.backends.tensorrt.library import Library, import_tensorrt
from precision_tuner.backends.tensorrt.runner import EngineRunner
from precision_tuner.backends.worker import Worker
from precision_tuner.commands.settings import load_job, stated_profile
from precision_tuner.formats.plan import Plan
from precision_tuner.formats.policy import read_policy
from precision_tuner.graph.load import load_model
from precision_tuner.policies.rules import resolve_rules
from precision_tuner.rewrites.fused_norms import FUSE_NORMS, decomposed_norms
from precision_tuner.samples.load import load_samples

HOUR = 3600


@dataclass
class BenchmarkModel:
    job_file: Path
    folder: Path
    _lock: Lock = field(default_factory=Lock)

    def prepare(self):
        """Make the reference once, and return the file that holds it."""
        work = self.folder / "reference"
        with self._lock:
            if not (work / "reference.pickle").exists():
                work.mkdir(parents=True, exist_ok=True)
                job = load_job(self.job_file, {})
                model = load_model(Path(job.model), work)[0]
                samples = load_samples(model, job, profile := stated_profile(job, model))
                reference = make_reference(model, samples.by_name, profile, job.accuracy)
                (work / "model.pickle").write_bytes(pickle.dumps((model, reference.profile)))
                (work / "reference.pickle").write_bytes(pickle.dumps(reference))
        return work / "reference.pickle"

    def model_and_profile(self):
        return pickle.loads(self.prepare().with_name("model.pickle").read_bytes())


def worst_ratios(reference, runner):
    """Of error to limit, for each role of case."""
    checks = reference.score(runner.run)
    roles = {case.role for case in reference.cases}
    return {
        role: max(worst(checks[case.name]).ratio for case in reference.cases if case.role == role) for role in roles
    }


def polygraphy(options, benchmark, folder):
    """Its check sees the samples that the tuner searches on. It keeps each passing engine under `good`."""
    command = [sys.executable, Path(sys.executable).with_name("polygraphy"), "debug", "precision"]
    command += [benchmark.job_file.with_suffix(".onnx"), "--fp16", "--mode", "bisect", *options]
    profile = benchmark.model_and_profile()[1]
    for part, shapes in profile.parts().items() if profile.min != profile.max else ():
        command += [f"--trt-{part}-shapes", *(f"{name}:{list(shape)}" for name, shape in shapes.items())]
    command += ["--tactic-sources", "edge_mask_convolutions", "jit_convolutions"]  # the tuner's
    command += ["--artifacts", "polygraphy_debug.engine", "--art-dir", "."]
    command += ["--check", sys.executable, Path(__file__).resolve(), benchmark.prepare(), "polygraphy_debug.engine"]
    with (folder / "log").open("w") as log:
        subprocess.run(command, cwd=folder, stdout=log, stderr=log, check=False)


def autocast(benchmark, folder):
    """AutoCast's own graph needs strong typing, so its choice of nodes is built as pins. Run autocast.py first."""
    choice = json.loads(benchmark.job_file.with_suffix(".autocast.json").read_text())
    model = benchmark.model_and_profile()[0]
    norms = decomposed_norms(model) if choice["fuses_norms"] else []
    pinned = set(choice["fp32_nodes"]) & model.float_nodes.keys()
    pinned.update(norm.steps[-1].name for norm in norms if norm.steps[-1].output[0] in choice["fp32_tensors"])
    for name, node in model.float_nodes.items():  # it removes the model's own Casts
        if (
            node.op_type == "Cast"
            and node.input[0] in model.producers
            and model.producers[node.input[0]].name in pinned
        ):
            pinned.add(name)
    plan = Plan(
        "fp16", frozenset(pinned), True, rewrites=FUSE_NORMS.on(frozenset().union(*(norm.nodes for norm in norms)))
    )
    build(plan, benchmark, folder)


def rebuild(benchmark, folder):
    """The tuner's winner, built cold like the others. Run the tuner first."""
    rules = read_policy(benchmark.folder / TUNER / "tuned.policy.yaml").precision
    build(resolve_rules(rules, benchmark.model_and_profile()[0]), benchmark, folder)


def build(plan, benchmark, folder):
    model, profile = benchmark.model_and_profile()
    with closing(Worker(TensorRTBackend())) as worker:
        worker.call(HOUR, TensorRTBackend.build, model, plan, profile).rename(folder / "built.engine")


PEERS = {
    f"polygraphy-{direction}-{wide}": partial(polygraphy, ["--dir", direction, *flags])
    for direction in ("forward", "reverse")
    for wide, flags in (("tf32", ["--tf32"]), ("fp32", []))
}
PEERS |= {"autocast": autocast, REBUILD: rebuild}
PEERS |= {name: partial(build, Plan(name, allow_tf32=name == "fp16")) for name in ("fp32", "tf32", "fp16")}

if __name__ == "__main__":
    whole = pickle.loads(Path(sys.argv[1]).read_bytes())
    searched = replace(whole, cases=[case for case in whole.cases if case.role == "search"])
    ratio = worst_ratios(searched, EngineRunner(Library(import_tensorrt()), Path(sys.argv[2])))["search"]
    print(f"{ratio:.2g} of the limit")
    sys.exit(ratio > 1)
