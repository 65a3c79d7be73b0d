"""Make a half-precision matrix product sum in fp32, which TensorRT otherwise need not do.

The product is pinned between half-precision Identity nodes. Retyping then casts both factors up and the result down,
which TensorRT compiles as one half-precision product with an fp32 accumulator.
"""

from precision_tuner.formats.plan import Edit
from precision_tuner.graph.model import Model
from precision_tuner.graph.surgery import Surgery
from precision_tuner.rewrites.rewrite import Rewrite


class Fp32Sums(Rewrite):
    key = "fp32_accumulation"
    kind = "MatMul"
    summary = "matrix product(s) summed in fp32"
    label = "fp32 sums"
    speed = "slower"

    def find(self, model: Model) -> list[str]:
        return [node.name for node in model.float_nodes_of({"MatMul"})]

    def apply(self, surgery: Surgery, edits: dict[str, Edit], pinned: set[str]) -> None:
        for product in map(surgery.nodes.__getitem__, sorted(edits.keys() - pinned)):
            product.inputs = [surgery.add("Identity", factor) for factor in product.inputs]
            surgery.add_after(product, "Identity")
            pinned.add(product.name)


FP32_SUMS = Fp32Sums()
