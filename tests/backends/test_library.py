"""Which lowering each TensorRT gets. The stand-ins have only the names and values of its flags."""

from enum import IntEnum
from types import SimpleNamespace

import pytest
from graphs import HEALTHY
from scripted import ScriptedTensorRT

from precision_tuner import build, tune, verify
from precision_tuner.backends import select
from precision_tuner.backends.tensorrt.library import Library

FLAGS = {
    8: ({"EXPLICIT_BATCH": 0}, ["FP16"]),
    10: ({"EXPLICIT_BATCH": 0, "STRONGLY_TYPED": 1}, ["FP16"]),
    11: ({"STRONGLY_TYPED": 0}, ["TF32"]),
}


def flags_of(version):
    network, builder = FLAGS[version]
    return SimpleNamespace(
        __name__="tensorrt",
        __version__=f"{version}.6",
        NetworkDefinitionCreationFlag=IntEnum("Network", network),
        BuilderFlag=IntEnum("Builder", builder),
        DataType=None,
        ILogger=object,
        init_libnvinfer_plugins=lambda *_: None,
    )


@pytest.mark.parametrize(
    ("version", "asked", "lowering", "mask"),
    [
        (8, None, "builder-constraints", 0b01),
        (8, "typed-graph", "builder-constraints", 0b01),
        (10, None, "typed-graph", 0b11),
        (10, "builder-constraints", "builder-constraints", 0b01),
        (11, "builder-constraints", "typed-graph", 0),
    ],
)
def test_the_typed_graph_is_the_default_wherever_it_can_be_built(version, asked, lowering, mask):
    library = Library(flags_of(version), asked)
    assert (library.lowering, library.network_flags) == (lowering, mask)


@pytest.mark.usefixtures("inline_workers", "no_study")
def test_a_stored_policy_is_built_with_the_lowering_and_workspace_that_it_records(tmp_path, monkeypatch):
    model, data = HEALTHY.save(tmp_path)
    policy = tune(model, data=data, backend=ScriptedTensorRT(), precisions="fp16", workspace="1MB").written[0]
    given = []

    def tensorrt(settings):
        given.append((settings.lowering, settings.workspace_bytes))
        return ScriptedTensorRT()

    monkeypatch.setattr(select, "TensorRTBackend", tensorrt)
    monkeypatch.setitem(select.BACKENDS, "tensorrt", tensorrt)
    monkeypatch.setattr(select, "cuda", SimpleNamespace(has_gpu=lambda: True))
    verify(policy)
    build(policy)
    build(policy, unchecked=True)
    tune(model, data=data, precisions="fp16", start_from=policy)
    result = tune(model, data=data, precisions="fp16", start_from=policy, lowering="typed-graph")
    assert given == [("builder-constraints", 10**6)] * 4 + [("typed-graph", 10**6)]
    assert any("no `typed-graph` lowering" in note for note in result.outcome.notes)
