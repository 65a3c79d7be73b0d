"""Names that outlast a new export. PyTorch's dynamo exporter numbers its nodes, but notes the module of each."""

import re
from collections import Counter
from collections.abc import Collection, Iterable

from onnx import NodeProto

from precision_tuner.formats.patterns import patterns_for, select
from precision_tuner.graph.flat import flat
from precision_tuner.graph.model import Model, per_model

_SCOPES_KEY = "pkg.torch.onnx.name_scopes"  # a Python list of the enclosing modules, and then the node's own name
_INNERMOST_MODULE = re.compile(r"'([^']*)', '[^']*'\]$")


@per_model
def module_paths(model: Model) -> dict[str, str]:
    """For nodes that work on floats, as `block.0.norm/Mul_1`, and for the constants that they read, as `.../Mul:1`."""
    model, paths, seen = flat(model), {}, Counter[str]()
    for name, node in model.float_nodes.items():
        if (module := _module_of(node)) is not None:
            path = f"{module}/{node.op_type}"
            paths[name] = f"{path}_{seen[path]}" if seen[path] else path
            seen[path] += 1
            for index, tensor in enumerate(node.input):
                if tensor in model.constants:
                    paths.setdefault(tensor, f"{paths[name]}:{index}")
    return paths


def operations(model: Model) -> dict[str, tuple[str, str, int]]:
    """What identifies each node on floats across exports. Another of its kind in its module may renumber it."""
    paths = module_paths(model.main)
    kinds = {name: (_module_of(node), node.op_type) for name, node in model.float_nodes.items()}
    counts = Counter(kinds.values())
    return {name: (paths.get(name, name), kind[1], counts[kind] * (name in paths)) for name, kind in kinds.items()}


def _module_of(node: NodeProto) -> str | None:
    scopes = next((entry.value for entry in node.metadata_props if entry.key == _SCOPES_KEY), "")
    return found[1] if (found := _INNERMOST_MODULE.search(scopes)) else None


def select_in(model: Model, patterns: Iterable[str], names: Collection[str], kind: str) -> frozenset[str]:
    return select(patterns, names, kind, module_paths(model.main))


def patterns_in(model: Model, selected: Collection[str], names: Collection[str]) -> list[str]:
    return patterns_for(selected, names, module_paths(model.main))
