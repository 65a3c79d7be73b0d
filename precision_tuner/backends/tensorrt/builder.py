"""Turn a model and a plan into a serialized engine."""

from dataclasses import dataclass
from typing import Any

from precision_tuner.backends.tensorrt.constraints import constrain, layers_of
from precision_tuner.backends.tensorrt.library import Library, for_input
from precision_tuner.formats.plan import Plan
from precision_tuner.graph.dimensions import with_dimensions_apart
from precision_tuner.graph.model import Model
from precision_tuner.lowering.constrained import constrained_graph
from precision_tuner.lowering.free_layers import can_insist_on_half
from precision_tuner.lowering.habits import HABITS
from precision_tuner.lowering.typed import typed_graph
from precision_tuner.samples.shapes import Profile
from precision_tuner.system.errors import InputError, summary


@dataclass(frozen=True)
class PreparedNetwork:
    network: Any
    config: Any
    parser: Any  # owns the weights until the build ends
    insists_on_half: bool


class Builder:
    """Kept between builds, since creating TensorRT's builder takes seconds."""

    def __init__(self, library: Library, workspace_bytes: int | None = None) -> None:
        self._library, self._workspace_bytes = library, workspace_bytes
        self._builder = library.trt.Builder(library.logger)

    def prepare(self, model: Model, plan: Plan, profile: Profile, *, insist: bool = True) -> PreparedNetwork:
        """Without `insist`, a weakly typed builder may keep unpinned layers in fp32."""
        library, trt = self._library, self._library.trt
        library.problems()
        weakly_typed = HABITS[library.lowering].is_weakly_typed
        lowered, plan = constrained_graph(model, plan) if weakly_typed else (typed_graph(model, plan), plan)
        insist = insist and weakly_typed and can_insist_on_half(lowered, plan)
        network, parser = self.parse(with_dimensions_apart(lowered, profile.unequal))

        config = self._builder.create_builder_config()
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # for the inspector
        library.target_this_gpu(config)
        if self._workspace_bytes:
            config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, self._workspace_bytes)
        if not plan.uses_tf32:
            config.clear_flag(trt.BuilderFlag.TF32)
        if not any("PLUGIN" in layer.type.name for layer in layers_of(network)):
            library.drop_external_tactics(config)
        if weakly_typed:
            constrain(trt, network, config, lowered, plan, insist=insist)
        self._add_profile(network, config, profile)
        return PreparedNetwork(network, config, parser, insist)

    def parse(self, model: Model) -> tuple[Any, Any]:
        """The network and its parser."""
        library = self._library
        network = self._builder.create_network(library.network_flags)
        parser = library.trt.OnnxParser(network, library.logger)
        if not parser.parse_from_file(str(model.path)):
            reasons = [str(parser.get_error(index)) for index in range(parser.num_errors)]
            raise InputError(
                f"{library.title} cannot parse the model: {summary('; '.join(reasons) or library.problems())}."
                " Give its plugin with --plugins, export it without that operator, or use a newer TensorRT."
            )
        return network, parser

    def _add_profile(self, network: Any, config: Any, profile: Profile) -> None:
        inputs = list(map(network.get_input, range(network.num_inputs)))
        shapes = self._builder.create_optimization_profile()
        for tensor in inputs:
            if tensor.is_shape_tensor:
                if tensor.name not in profile.values:
                    raise InputError(
                        f"Input {tensor.name!r} holds a shape, but no range is known for its values. Export it as a"
                        " constant, or as integers of a fixed count, and tune again."
                    )
                shapes.set_shape_input(tensor.name, *map(list, profile.values[tensor.name]))
            elif -1 in tuple(tensor.shape):
                shapes.set_shape(tensor.name, *(for_input(tensor.name, part) for part in profile.parts().values()))
        config.add_optimization_profile(shapes)  # even if empty: 8.6 needs one for outputs sized by the data

    def build(self, prepared: PreparedNetwork) -> memoryview:
        engine = self._builder.build_serialized_network(prepared.network, prepared.config)
        if engine is None:
            raise RuntimeError(f"{self._library.title} could not build it: {self._library.problems()}")
        return memoryview(engine)
