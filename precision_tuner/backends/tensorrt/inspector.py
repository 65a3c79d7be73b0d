"""Read the engine inspector's report."""

import json
import re

from precision_tuner.backends.protocol import EngineLayers

# Types are named in a word or in prose, under `Format/Datatype` up to TensorRT 10 and under `Datatype` from 11.
_REDUCED = re.compile(r"half|fp16|bf16|bfloat16|int8|fp8", re.IGNORECASE)


def count_layers(report: str) -> EngineLayers:
    layers = json.loads(report, strict=False)["Layers"]  # 8.6 leaves control characters unescaped
    if not all(isinstance(layer, dict) for layer in layers):
        raise ValueError("the engine was built without details")
    tensors = [[*layer.get("Inputs", []), *layer.get("Outputs", [])] for layer in layers]
    types = [" ".join(one.get("Datatype") or one.get("Format/Datatype", "") for one in own) for own in tensors]
    reduced = sum(bool(_REDUCED.search(own)) for own in types)
    return EngineLayers(len(layers), reduced)
