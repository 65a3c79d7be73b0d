"""Record which nodes ModelOpt AutoCast keeps in fp32, as NAME.autocast.json beside the model. It needs no GPU.

    python benchmarks/autocast.py FOLDER/NAME.onnx

Run it in an environment of its own with `nvidia-modelopt[onnx]`, which pins an older onnx. It calibrates on the
first sample.
"""

import json
import os
import resource
import sys
import time
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnx
from modelopt.onnx.autocast import convert_to_mixed_precision


def count_norms(model):
    return sum(node.op_type == "LayerNormalization" for node in model.graph.node)


if __name__ == "__main__":
    path = Path(sys.argv[1])
    start = time.monotonic()
    sample = path.with_name(f"{path.stem}-samples") / "0.npz"
    converted = convert_to_mixed_precision(str(path), calibration_data=str(sample), keep_io_types=True)
    seconds = time.monotonic() - start
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20

    graph = converted.graph
    types = {value.name: value.type.tensor_type.elem_type for value in [*graph.value_info, *graph.output]}
    choice = {
        "seconds": round(seconds, 1),
        "peak_gb": round(peak_gb, 1),
        "fuses_norms": count_norms(converted) > count_norms(onnx.load(path)),
        "fp32_tensors": [name for name, element in types.items() if element == onnx.TensorProto.FLOAT],
        "fp32_nodes": [
            node.name
            for node in graph.node
            if node.op_type != "Cast" and any(types.get(name) == onnx.TensorProto.FLOAT for name in node.output)
        ],
    }
    path.with_suffix(".autocast.json").write_text(json.dumps(choice))
    print(f"{path.name}: {len(choice['fp32_nodes'])} nodes in fp32, {seconds:.0f} s, {peak_gb:.1f} GB")
