"""Time every command on each model, on the GPU where there is one.

python benchmarks/commands.py MODELS NAME ...
"""

import sys
import tempfile
from pathlib import Path

from large import measure

from precision_tuner.system import cuda


def commands(job):
    emulate = [] if cuda.has_gpu() else ["--backend", "emulate"]
    yield "tune", [job, "-o", "m.policy.yaml", "--fresh"]
    yield "tune, resumed", [job, "-o", "m.policy.yaml"]
    yield "batch, resumed", ["batch", job, "-o", ".", *emulate]
    yield "batch, unchanged", ["batch", job, "-o", ".", *emulate]
    yield "verify", ["verify", "m.policy.yaml", *emulate]
    if cuda.has_gpu():
        yield "verify --engine", ["verify", "m.policy.yaml", "--engine", "m.policy.engine"]
        yield "build", ["build", "m.policy.yaml"]
    yield "diagnose", ["diagnose", job]
    yield "export", ["export", "m.policy.yaml"]
    yield "export --format trtexec", ["export", "m.policy.yaml", "--format", "trtexec"]
    yield "schema", ["schema", "job"]
    yield "--help", ["--help"]


if __name__ == "__main__":
    for name in sys.argv[2:]:
        with tempfile.TemporaryDirectory() as folder:
            for title, arguments in commands(str(Path(sys.argv[1], f"{name}.yaml").resolve())):
                seconds, peak = measure(folder, *arguments, exit_codes=(0, 1) if title == "diagnose" else (0,))
                print(f"{name}: {title}: {seconds:.2f} s, {peak / 1e9:.2f} GB", flush=True)
