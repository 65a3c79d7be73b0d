"""Keep a matrix product in fp16 although its result overflows: shrink its weights, and grow the result in fp32."""

from precision_tuner.formats.plan import Edit, Plan
from precision_tuner.formats.policy import EARLIER_REASON, RescaleRule
from precision_tuner.graph.model import Model
from precision_tuner.graph.modules import patterns_in, select_in
from precision_tuner.graph.surgery import Surgery
from precision_tuner.rewrites.rewrite import Rewrite

_LINEAR_IN_WEIGHTS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})


class Rescale(Rewrite):
    """An edit's amount is the factor. It is a power of two, so fp32 results stay exactly as they are."""

    key = "rescale"
    kind = "matrix product with constant weights"
    summary = "matrix product(s) rescaled by {edit.amount}: {edit.why}"
    label = "rescaled"
    speed = "same"

    def find(self, model: Model) -> list[str]:
        weights = {"", *filter(model.is_float, model.constants)}
        return [node.name for node in model.float_nodes_of(_LINEAR_IN_WEIGHTS) if weights.issuperset(node.input[1:])]

    def apply(self, surgery: Surgery, edits: dict[str, Edit], pinned: set[str]) -> None:
        for name, factor in sorted((name, edit.amount) for name, edit in edits.items()):
            product = surgery.nodes[name]
            for index, weights in enumerate(product.inputs):
                if index and weights.name:
                    smaller = surgery.values(weights) / factor
                    product.inputs[index] = surgery.constant(f"{weights.name}__rescaled", smaller)
            pinned.add(surgery.add_after(product, "Mul", surgery.constant(f"{name}/factor", factor)).name)

    def read(self, rule: list[RescaleRule], model: Model) -> frozenset[Edit]:
        last = {name: one for one in rule for name in select_in(model, one.nodes, self.find(model), self.kind)}
        return frozenset(Edit(self.key, name, one.by, one.why or EARLIER_REASON) for name, one in last.items())

    def write(self, edits: dict[str, Edit], model: Model) -> list[RescaleRule]:
        groups: dict[tuple[int, str | None], list[str]] = {}
        for name, edit in sorted(edits.items()):
            groups.setdefault((int(edit.amount), edit.why), []).append(name)
        products = self.find(model)
        return [
            RescaleRule(by=by, nodes=patterns_in(model, nodes, products), why=why)
            for (by, why), nodes in groups.items()
        ]


RESCALE = Rescale()


def beyond_fp16(plan: Plan) -> frozenset[str]:
    """The nodes whose values may leave fp16's range."""
    return plan.pinned | plan.in_bf16 | RESCALE.targets(plan)
