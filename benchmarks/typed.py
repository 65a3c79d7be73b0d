"""Score and time a policy's exported graph on ONNX Runtime's CUDA provider.

python benchmarks/typed.py MODELS RESULTS NAME ...    # after compare.py
"""

import pickle
import sys
from pathlib import Path

from peers import BenchmarkModel, worst_ratios

from precision_tuner import export
from precision_tuner.backends.onnxruntime import CudaSessionRunner
from precision_tuner.formats.policy import read_policy
from precision_tuner.graph import sessions
from precision_tuner.policies.rules import resolve_rules

if __name__ == "__main__":
    models, results = (Path(argument).resolve() for argument in sys.argv[1:3])
    sessions.has_cuda_provider()
    for name in sys.argv[3:]:
        benchmark = BenchmarkModel(models / f"{name}.yaml", results / f"{name}-typed")
        reference = pickle.loads(benchmark.prepare().read_bytes())
        policy = results / name / "precision-tuner" / "tuned.policy.yaml"
        plan = resolve_rules(read_policy(policy).precision, benchmark.model_and_profile()[0])
        runner = CudaSessionRunner(export(policy, benchmark.folder / "typed.onnx").path, plan)
        ratios = ", ".join(f"{role} {ratio:.2g}" for role, ratio in sorted(worst_ratios(reference, runner).items()))
        print(f"{name}: {runner.time(reference.timed_case.inputs, 0.5).median_ms:.3f} ms; of the limit: {ratios}")
