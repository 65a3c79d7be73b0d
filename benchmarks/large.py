"""Time and peak memory of a draft and its export, for made models of over 2 GB. It needs no GPU.

    python benchmarks/large.py FOLDER [table | layers ...]

Memory is the sum of the resident sizes of the command and its workers, sampled every 20 ms.
"""

import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import psutil

from precision_tuner.graph.weights import WeightFile

WIDTH = 1024
ROWS_AT_ONCE = 1000
# Rows of the embedding table, and feed-forward blocks. `layers` has the proportions of Qwen3-Embedding-0.6B.
SHAPES = {"table": (600_000, 1), "layers": (150_000, 28)}
HIDDEN = 8000


def make(folder, rows, blocks):
    """Each block has an RMS norm, whose squares overflow fp16."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "weights.bin").unlink(missing_ok=True)
    random, file, lines = np.random.default_rng(0), WeightFile(folder / "weights.bin"), ["x0 = Gather(table, ids)"]

    def weights(name, height, width, scale):
        sizes = [min(ROWS_AT_ONCE, height - start) for start in range(0, height, ROWS_AT_ONCE)]
        return file.store(
            name, (height, width), (random.standard_normal((size, width), "f4") * scale for size in sizes)
        )

    tensors = [weights("table", rows, WIDTH, 100)]
    for n in range(blocks):
        tensors += [weights(f"up{n}", WIDTH, HIDDEN, 0.03), weights(f"down{n}", HIDDEN, WIDTH, 0.3)]
        lines.append(
            f"s{n} = Mul(x{n}, x{n})  v{n} = ReduceMean<axes=[-1]>(s{n})  r{n} = Sqrt(v{n})  n{n} = Div(x{n}, r{n})"
            f"  h{n} = MatMul(n{n}, up{n})  a{n} = Relu(h{n})  d{n} = MatMul(a{n}, down{n})  x{n + 1} = Add(x{n}, d{n})"
        )
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]>'
        f"large (int64[1,64] ids) => (float[1,64,{WIDTH}] x{blocks}) {{ {' '.join(lines)} }}"
    )
    model.graph.initializer.extend(tensors)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    (folder / "samples").mkdir(exist_ok=True)
    for index in range(4):
        np.savez(folder / "samples" / f"{index}.npz", ids=random.integers(0, rows, (1, 64)))
    return (folder / "weights.bin").stat().st_size


def measure(folder, *arguments, exit_codes=(0,)):
    start, peak = time.monotonic(), 0
    process = psutil.Popen([sys.executable, "-m", "precision_tuner", *arguments], cwd=folder, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(one.memory_info().rss for one in [process, *process.children(recursive=True)]))
        time.sleep(0.02)
    if process.returncode not in exit_codes:
        sys.exit(f"tune {' '.join(arguments)} failed")
    return time.monotonic() - start, peak


if __name__ == "__main__":
    for name in sys.argv[2:] or SHAPES:
        size = make(place := Path(sys.argv[1], name), *SHAPES[name])
        for command in ("model.onnx --data samples --backend emulate", "export model.policy.yaml"):
            seconds, peak = measure(place, *command.split())
            print(f"{name}, {size / 1e9:.2f} GB: {command}: {seconds:.0f} s, {peak / 1e9:.2f} GB, {peak / size:.2f}x")
