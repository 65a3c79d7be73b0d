"""Time `tune record` and the reading of raw data, for each count of samples.

    python benchmarks/intake.py SCRATCH COUNT [COUNT ...]

Needs the `raw` extra. The data is made up, and the preprocessors come from the Hugging Face Hub.
"""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

from precision_tuner import record
from precision_tuner.commands.settings import load_job
from precision_tuner.graph.load import load_model
from precision_tuner.samples.load import load_samples
from precision_tuner.samples.raw import optional
from precision_tuner.samples.shapes import Profile

RANDOM = np.random.default_rng(0)
PROGRAM = """
import sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
for step in range(int(sys.argv[2])):
    session.run(None, {"x": numpy.full((1, 3, 224, 224), step % 97, numpy.float32)})
"""


def write_text(file):
    file.with_suffix(".txt").write_text("The quick brown fox jumps over the lazy dog. " * 4)


def write_picture(file):
    pixels = RANDOM.integers(0, 255, (480, 640, 3), np.uint8)
    optional("PIL.Image").fromarray(pixels).save(file.with_suffix(".jpg"))


def write_recording(file):
    optional("soundfile").write(file.with_suffix(".wav"), RANDOM.uniform(-1, 1, (5 * 44100, 2)), 44100)


KINDS = {
    "texts": (write_text, "int64[N,S]", "sentence-transformers/all-MiniLM-L6-v2"),
    "pictures": (write_picture, "float[N,3,224,224]", "microsoft/resnet-50"),
    "recordings": (write_recording, "float[N,T]", "facebook/wav2vec2-base-960h"),
}


def model_taking(kind, folder):
    text = f'<ir_version: 8, opset_import: ["": 17]> m ({kind} x) => ({kind} y) {{ y = Abs(x) }}'
    onnx.save(onnx.parser.parse_model(text), folder / "model.onnx")
    return folder / "model.onnx"


def seconds(action, *arguments):
    start = time.monotonic()
    action(*arguments)
    return f"{time.monotonic() - start:.2f} s"


def reading(name, folder, count):
    """The second time, so that the libraries are loaded."""
    write, kind, repository = KINDS[name]
    (data := folder / "data").mkdir(parents=True)
    for index in range(count):
        write(data / str(index))
    job = load_job(model_taking(kind, folder), {"data": data, "preprocessor": f"hf://{repository}"})
    model = load_model(Path(job.model), folder)[0]
    return [seconds(load_samples, model, job, Profile()) for _ in range(2)][1]


if __name__ == "__main__":
    for size in map(int, sys.argv[2:]):
        scratch = Path(sys.argv[1], str(size))
        times = {name: reading(name, scratch / name, size) for name in KINDS}
        command = [sys.executable, "-c", PROGRAM, scratch / "pictures" / "model.onnx", str(size)]
        times |= {"program": seconds(subprocess.check_call, command), "recorded": seconds(record, command, scratch)}
        print(size, times)
