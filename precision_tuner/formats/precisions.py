"""The table of precisions."""

from dataclasses import dataclass
from typing import Literal, get_args

Precision = Literal["fp32", "tf32", "fp16", "bf16"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)  # the widest first
HALF_PRECISIONS: tuple[Precision, ...] = ("fp16", "bf16")
ByteType = Literal["int8", "fp8"]  # for the operands of quantized layers
BYTE_TYPES: tuple[ByteType, ...] = get_args(ByteType)


@dataclass(frozen=True)
class NumberType:
    element: int  # in ONNX's `TensorProto.DataType`
    tensorrt: str  # in TensorRT's `DataType`
    largest: float
    exact_up_to: int  # the largest count that it holds without a gap
    opset: int = 1  # from which the usual operators take it
    capability: tuple[int, int] = (0, 0)  # the least that a GPU must have


NUMBER_TYPES = {
    "fp32": NumberType(1, "FLOAT", 3.4e38, 2**24),
    "tf32": NumberType(1, "FLOAT", 3.4e38, 2048, capability=(8, 0)),
    "fp16": NumberType(10, "HALF", 65504, 2048),
    "bf16": NumberType(16, "BF16", 3.39e38, 256, opset=17, capability=(8, 0)),
    "int8": NumberType(3, "INT8", 127, 127, opset=13),
    "fp8": NumberType(17, "FP8", 448, 16, opset=19, capability=(8, 9)),  # E4M3
}
FP16_MAX = NUMBER_TYPES["fp16"].largest
