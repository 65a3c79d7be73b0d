"""The table of export targets, by their name for `--format`."""

from precision_tuner.exports.ort_engine import wrapped_engine
from precision_tuner.exports.ort_tensorrt import provider_settings
from precision_tuner.exports.target import Target
from precision_tuner.exports.triton import model_repository
from precision_tuner.exports.trtexec import TRT_VERSIONS, trtexec_script
from precision_tuner.exports.typed_onnx import typed_onnx

TARGETS = {
    "onnx": Target(".typed.onnx", typed_onnx),
    "trtexec": Target(".trtexec.sh", trtexec_script, TRT_VERSIONS),
    "triton": Target(".triton", model_repository, TRT_VERSIONS, is_folder=True),
    "ort-engine": Target(".ort-engine.onnx", wrapped_engine),
    "ort-tensorrt": Target(".ort-tensorrt.json", provider_settings),
}
