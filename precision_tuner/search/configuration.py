"""A point in the search space."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from precision_tuner.formats.precisions import ByteType, Precision
from precision_tuner.trials.trial import Trial


@dataclass(frozen=True)
class Pins:
    """Nodes that engines showed to be at fault."""

    nodes: tuple[str, ...]
    why: str
    is_unexplained: bool = False  # so fewer of them may do, and no forecast can say which


@dataclass(frozen=True)
class Configuration:
    base: Precision
    guarded: bool = False  # with safe masks and the pins that the ranges require
    rewrites: bool = True  # norms are fused, and overflowing products rescaled
    depth: int = 0  # how many entries of the emulated ranking are pinned, left in float or, in TF32, split
    int8: bool = False
    fp8: bool = False
    accumulate: bool = False  # fp16 products sum in fp32
    bf16_for_range: bool = False  # products that overflow fp16 run in bf16
    allow_tf32: bool = True
    pin_attention: bool = True
    pin_movement: bool = True  # where digits require it. Where the range does, it is always pinned.
    bridges: bool = False  # all movement between fp32 nodes is pinned too, even where that is costly
    pins: tuple[Pins, ...] = ()
    halved: bool = False  # its pins are a blind try between a plan that passes and those that fail
    taps: bool = False  # it is built to measure where its error arises, and cannot win

    @property
    def byte_type(self) -> ByteType | None:
        return "fp8" if self.fp8 else "int8" if self.int8 else None

    @property
    def is_split_tf32(self) -> bool:
        return self.base == "tf32" and self.depth > 0

    @property
    def is_tuned(self) -> bool:
        """Whether it is more than a plain precision."""
        return self.guarded or self.is_split_tf32

    @property
    def parameters(self) -> dict[str, Any]:
        """Those that are not at their default, since storing each takes a transaction."""
        values = asdict(self)
        return {one.name: values[one.name] for one in fields(self) if values[one.name] != one.default}

    @classmethod
    def of(cls, parameters: dict[str, Any]) -> "Configuration":
        """From `parameters`, also after they were stored as JSON."""
        pins = tuple(Pins(**one | {"nodes": tuple(one["nodes"])}) for one in parameters.get("pins", ()))
        return replace(cls(**parameters), pins=pins)


Results = Mapping[Configuration, Trial]
