"""Time `tune batch`.

python benchmarks/batch.py gpu MODELS RESULTS NAME ...   # beside separate runs, with a corrupt model added
python benchmarks/batch.py cpu SCRATCH COUNT ...         # so many small drafts
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from compare import TUNER, run_tool
from large import measure
from peers import BenchmarkModel

BATCH = [sys.executable, "-m", "precision_tuner", "batch"]
_SMALL = """<ir_version: 8, opset_import: ["": 17]> small (float[8,64] x) => (float[8,64] y) {
    product = MatMul(x, weight)  square = Mul(product, product)  y = Sqrt(square) }"""


def timed(command):
    start = time.monotonic()
    subprocess.run(command, check=False)
    return time.monotonic() - start


def beside_separate_runs(models, results, names):
    separate = {}
    for name in names:
        if not (seconds := results / name / TUNER / "seconds.json").exists():  # as from compare.py
            run_tool(TUNER, BenchmarkModel(models / f"{name}.yaml", results / name))
        separate[name] = json.loads(seconds.read_text())
    corrupt = results / "corrupt.onnx"
    corrupt.write_bytes((models / f"{names[0]}.onnx").read_bytes()[:100_000])
    command = [*BATCH, *(models / f"{name}.yaml" for name in names), corrupt, "-o", results / "batch"]
    first, second, total = timed([*command, "--fresh"]), timed(command), sum(separate.values())
    print(f"Separate: {', '.join(f'{name} {seconds:.1f} s' for name, seconds in separate.items())}; {total:.1f} s")
    print(f"Batch: {first:.1f} s, {first / total:.2f} of that. Again: {second:.1f} s")


def save_small_jobs(folder, count):
    """No two are the same, and plain fp16 overflows in each."""
    for index in range(count):
        random, model = np.random.default_rng(index), onnx.parser.parse_model(_SMALL)
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(np.float32(random.normal(0, 50, (64, 64))), "weight")
        )
        onnx.save(model, folder / f"{index}.onnx")
        (folder / f"{index}-samples").mkdir()
        for sample in range(4):
            np.savez(folder / f"{index}-samples" / f"{sample}.npz", x=np.float32(random.normal(size=(8, 64))))


def scaling(scratch, counts):
    scratch.mkdir(exist_ok=True)
    for count in counts:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            save_small_jobs(Path(folder), count)
            command = ["batch", ".", "--backend", "emulate", "--data", "{folder}/{name}-samples"]
            for run, flags in (("first", ["--fresh"]), ("again", [])):
                seconds, peak = measure(folder, *command, *flags)
                print(f"{count} jobs, {run}: {seconds:.1f} s, {peak / 1e6:.0f} MB", flush=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case "gpu", models, results, *names if names:
            beside_separate_runs(Path(models).resolve(), Path(results).resolve(), names)
        case "cpu", scratch, *counts:
            scaling(Path(scratch), map(int, counts))
        case _:
            sys.exit(__doc__)
