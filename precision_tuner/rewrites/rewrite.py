"""What every rewrite provides."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from typing import Any, ClassVar, Literal

from precision_tuner.formats.plan import Edit, Plan
from precision_tuner.graph.model import Model
from precision_tuner.graph.modules import patterns_in, select_in
from precision_tuner.graph.surgery import Surgery


class Rewrite(ABC):
    key: ClassVar[str]  # under `precision` in a policy
    kind: ClassVar[str]  # what the key's patterns select
    summary: ClassVar[str]  # how a report goes on after the count of its targets
    label: ClassVar[str] = ""  # in the names of candidates. Among equal ones, the fewest labelled edits win.
    opset: ClassVar[int] = 1
    is_automatic: ClassVar[bool] = False  # guarded candidates apply it to all that it finds, if fp32 results stay
    speed: ClassVar[Literal["same", "slower", "unknown"]] = "unknown"

    @abstractmethod
    def find(self, model: Model) -> Collection[str]:
        """The nodes or tensors that it can apply to."""

    @abstractmethod
    def apply(self, surgery: Surgery, edits: dict[str, Edit], pinned: set[str]) -> None:
        """Change the graph at the targets of `edits`, and keep `pinned` up to date."""

    def on(self, targets: Iterable[str], amount: float = 0, why: str | None = None) -> frozenset[Edit]:
        return frozenset(Edit(self.key, target, amount, why) for target in targets)

    def targets(self, plan: Plan) -> frozenset[str]:
        return frozenset(plan.edits(self.key))

    def read(self, rule: Any, model: Model) -> frozenset[Edit]:
        """From the value of its key in a policy."""
        return self.on(select_in(model, rule, self.find(model), self.kind))

    def write(self, edits: dict[str, Edit], model: Model) -> Any:
        return patterns_in(model, edits, self.find(model))

    def describe(self, edits: dict[str, Edit]) -> str:
        return f"{len(edits)} " + self.summary.format(edit=edits[min(edits)])
