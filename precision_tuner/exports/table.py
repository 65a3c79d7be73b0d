"""The table of export targets, by their name for `--format`."""

from precision_tuner.exports.ort_tensorrt import provider_settings
from precision_tuner.exports.target import Target
from precision_tuner.exports.trtexec import TRT_VERSIONS, trtexec_script
from precision_tuner.exports.typed_onnx import typed_onnx

TARGETS = {
    "onnx": Target(".typed.onnx", typed_onnx),
    "trtexec": Target(".trtexec.sh", trtexec_script, TRT_VERSIONS, mode=0o755),
    "ort-tensorrt": Target(".ort-tensorrt.json", provider_settings),
}
