"""The lowerings that a back end can use, and the habits of each that a search must know."""

from dataclasses import dataclass
from typing import Literal

from precision_tuner.formats.job import LoweringName

Lowering = LoweringName | Literal["emulation"]


@dataclass(frozen=True)
class Habits:
    is_weakly_typed: bool = False  # the builder picks fp32 or half by timing both, and leaves Q/DQ nodes free
    pinned_moves_are_costly: bool = False  # a pinned Transpose can send a whole fused region back to fp32
    fp32_sums_are_cheap: bool = False  # elsewhere they cost as much as a pin, or are the default
    slow_quantized_attention: bool = False  # a ViT took 11% longer in INT8 than in fp16


HABITS: dict[Lowering, Habits] = {
    "typed-graph": Habits(fp32_sums_are_cheap=True),
    "builder-constraints": Habits(is_weakly_typed=True, pinned_moves_are_costly=True, slow_quantized_attention=True),
    "emulation": Habits(),
}
