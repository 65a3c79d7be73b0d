"""Run the engine that a policy was measured with.

    python run_engine.py model.policy.yaml sample.npz

This needs tensorrt, cuda-bindings, NumPy and PyYAML, and not precision-tuner. It does not handle inputs that hold a
shape, or outputs whose size depends on the data.
"""

import hashlib
import sys
from pathlib import Path

import numpy as np
import yaml

DTYPES = {"FLOAT": "float32", "HALF": "float16"}  # the others have NumPy's names


def measured_engine(policy):
    recorded = yaml.safe_load(policy.read_bytes())["evidence"]["engine"]
    content = (policy.parent / recorded["path"]).read_bytes()
    if hashlib.sha256(content).hexdigest() != recorded["sha256"]:
        raise ValueError(f"{recorded['path']} is not the engine that was measured")
    return content


def checked(result):
    status, *values = result
    if status.value:
        raise RuntimeError(status.name)
    return values[0] if values else None


def run(content, inputs):
    import tensorrt as trt
    from cuda.bindings import driver

    trt.init_libnvinfer_plugins(logger := trt.Logger(), "")
    runtime = trt.Runtime(logger)
    if (engine := runtime.deserialize_cuda_engine(content)) is None:
        raise RuntimeError("the engine needs the GPU model and TensorRT version that the policy records")
    context = engine.create_execution_context()
    names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
    types = {name: engine.get_tensor_dtype(name).name for name in names}
    dtypes = {name: DTYPES.get(kind, kind.lower()) for name, kind in types.items()}
    outputs = [name for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.OUTPUT]

    arrays = {name: np.array(inputs[name], dtypes[name], order="C") for name in names if name not in outputs}
    for name, array in arrays.items():
        if not context.set_input_shape(name, array.shape):
            raise ValueError(f"the engine was not built for {name} in the shape {array.shape}")
    arrays |= {name: np.empty(tuple(context.get_tensor_shape(name)), dtypes[name]) for name in outputs}

    memory = {name: checked(driver.cuMemAlloc(max(1, array.nbytes))) for name, array in arrays.items()}
    for name, array in arrays.items():
        context.set_tensor_address(name, int(memory[name]))
        if name not in outputs:
            checked(driver.cuMemcpyHtoD(memory[name], array.ctypes.data, array.nbytes))
    if not context.execute_async_v3(0):
        raise RuntimeError("the engine did not run")
    for name in outputs:  # a copy on the default stream waits for the engine
        checked(driver.cuMemcpyDtoH(arrays[name].ctypes.data, memory[name], arrays[name].nbytes))
    for address in memory.values():
        checked(driver.cuMemFree(address))
    return {name: arrays[name] for name in outputs}


if __name__ == "__main__":
    for output, values in run(measured_engine(Path(sys.argv[1])), np.load(sys.argv[2])).items():
        print(output, values.shape, values.dtype)
