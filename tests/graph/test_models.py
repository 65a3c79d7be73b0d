"""Every ordinary kind of model goes through tune, export and verify, or is refused with the reason."""

import numpy as np
import onnx
import onnx.parser
import pytest
from editing import edit
from field_faults import ROTARY
from graphs import HEALTHY, WEIGHT, Example, evaluate, load, normal, parse, relative_error
from kinds import KINDS, PLUGIN, SHAPE_INPUT, in_branches, quantized, rows
from onnx import TensorProto
from packaging.version import Version
from scripted import FaultyTensorRT

from precision_tuner import InputError, export, tune, verify
from precision_tuner.formats.plan import Plan
from precision_tuner.graph import save, sessions, weights
from precision_tuner.graph.load import load_model
from precision_tuner.graph.regions import Regions
from precision_tuner.lowering.operators import half_on_request
from precision_tuner.lowering.quantization import quantized_products
from precision_tuner.lowering.typed import typed_graph
from precision_tuner.rewrites.early_sines import EARLY_SINES
from precision_tuner.rewrites.table import rewritten

pytestmark = pytest.mark.usefixtures("inline_workers", "no_study")


def boundary(proto):
    constants = {tensor.name for tensor in proto.graph.initializer}
    values = [value for value in [*proto.graph.input, *proto.graph.output] if value.name not in constants]
    return [(value.name, value.type.tensor_type.elem_type, len(value.type.tensor_type.shape.dim)) for value in values]


def run_typed(proto, sample):
    """Older CPU providers truncate where an fp16 QuantizeLinear must round."""
    if Version(sessions.VERSION) < Version("1.32") and any(
        node.op_type == "QuantizeLinear" for node in proto.graph.node
    ):
        return evaluate(proto, sample)
    return sessions.run_session(sessions.open_session(proto.SerializeToString()), sample)


@pytest.mark.parametrize("kind", KINDS)
def test_it_is_tuned_exported_and_verified(tmp_path, kind):
    if kind == "Q/DQ at opset 23" and Version(sessions.VERSION) < Version("1.24"):
        pytest.skip("this ONNX Runtime cannot load the model")
    example = KINDS[kind]
    model, data = example.save(tmp_path)
    policy = tune(model, data=data, backend="emulate", precisions="fp16").written[0]
    assert verify(policy, backend="emulate").passed
    typed = onnx.load(export(policy).path)
    onnx.checker.check_model(typed, full_check=True)
    assert boundary(typed) == boundary(example.model)

    loaded = load(example.model, tmp_path)
    in_bf16 = typed_graph(loaded, Plan("bf16", also_half=half_on_request(loaded)))
    onnx.checker.check_model(in_bf16.path, full_check=True)
    for sample in example.samples(2):
        sample = {name: np.asarray(values) for name, values in sample.items()}
        expected = sessions.run_session(sessions.open_session(loaded.path), sample)
        for name, values in run_typed(typed, sample).items():
            assert values.shape == expected[name].shape
            assert not values.size or relative_error(values, expected[name]) < 0.01 or not values.any(), name


def test_branches_and_their_weights_run_in_half_precision_unless_pinned(tmp_path):
    example = in_branches()
    model = load(example.model, tmp_path)
    for pins, element, least in [((), TensorProto.FLOAT16, 1e-5), (("h", "y"), TensorProto.FLOAT, 0)]:
        typed = typed_graph(model, Plan("fp16", frozenset(pins), also_half=half_on_request(model)))
        assert {tensor.data_type for tensor in typed.constants.values()} == {element}
        for sample in example.samples(2):
            error = relative_error(evaluate(typed.path, sample)["y"], evaluate(example.model, sample)["y"])
            assert least <= error <= 300 * least


def test_a_policy_that_does_not_list_a_branch_keeps_it_in_fp32(tmp_path):
    model, data = in_branches().save(tmp_path)
    policy = tune(model, data=data, backend="emulate", precisions="fp16").written[0]

    def weight_types():
        return {tensor.data_type for tensor in onnx.load(export(policy).path).graph.initializer}

    assert weight_types() == {TensorProto.FLOAT16}
    edit(policy, "  also_half: [y]\n", "")
    assert weight_types() == {TensorProto.FLOAT}
    with pytest.raises(InputError, match="cannot pin node 'y'"):  # a bare --fp16 would not keep it there
        export(policy, format="trtexec", trt_version=8)


@pytest.mark.parametrize("opset", [13, 19, 23])
def test_a_quantized_model_keeps_its_ranges_and_its_other_layers_become_fp16(tmp_path, opset):
    model = load(quantized(opset).model, tmp_path)
    for half in ("fp16", "bf16"):
        typed = typed_graph(
            model,
            Plan(half, quantized_products(model) if half == "bf16" else frozenset(), also_half=half_on_request(model)),
        )
        sources = [typed.producers[name] for name in typed.nodes["first"].input]
        assert [node.op_type for node in sources] == ["DequantizeLinear"] * 2
        assert [typed.values(node.input[1]) for node in sources] == [1 / 32] * 2
        assert typed.types[typed.nodes["y"].input[1]] != TensorProto.FLOAT


def test_a_rotary_embedding_needs_no_pin_on_its_moves(tmp_path):
    model = load(ROTARY.model, tmp_path)
    lowered, plan = rewritten(
        model, Plan("fp16", Regions(model).index_arithmetic, rewrites=EARLY_SINES.on(EARLY_SINES.find(model)))
    )
    assert {lowered.nodes[name].op_type for name in plan.pinned & lowered.nodes.keys()} == {"Cast", "Cos", "Mul", "Sin"}
    sample = ROTARY.make_inputs(1)
    assert relative_error(evaluate(lowered.path, sample)["y"], evaluate(ROTARY.model, sample)["y"]) < 1e-6


def test_only_a_policy_that_says_so_takes_its_sines_early(tmp_path):
    model, data = ROTARY.save(tmp_path)
    options = {"data": data, "backend": "emulate", "precisions": "fp16"}
    assert EARLY_SINES.targets(tune(model, **options).outcome.winner.plan) == {"cosine", "sine"}
    assert EARLY_SINES.targets(tune(model, always_fp32=["first"], **options).outcome.winner.plan) == {"sine"}
    assert "turned" in rewritten(load(ROTARY.model, tmp_path), Plan("fp16", frozenset({"cosine", "sine"})))[0].nodes


def test_the_values_of_a_shape_input_are_recorded_and_exported(tmp_path):
    model, data = SHAPE_INPUT.save(tmp_path)
    result = tune(model, data=data, backend="emulate", precisions="fp32")
    recorded = result.policy.evidence.shape_values["size"]
    assert (recorded.min, recorded.opt, recorded.max) == ([8, 16], [16, 16], [24, 32])
    assert "--maxShapes=size:24x32" in export(result.written[0], format="trtexec").text
    with pytest.raises(InputError, match="holds a shape, which cannot be made up"):
        tune(model, backend="emulate")


def test_large_weights_are_read_and_written_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "_CHUNK_VALUES", 1000)
    monkeypatch.setattr(save, "EMBEDDED_BYTES", 0)
    table = normal(300, 64)
    proto = parse("(int64[5] ids) => (float[5,64] y) { y = Gather(table, ids) }", table=table)
    model, data = Example(proto, lambda seed: {"ids": np.arange(5) * 70 + seed}).save(tmp_path)
    onnx.save(proto, model, save_as_external_data=True, location="table.bin")
    exported = export(tune(model, data=data, backend="emulate", precisions="fp16").written[0]).path
    assert exported.stat().st_size < 1000
    np.testing.assert_array_equal(
        onnx.numpy_helper.to_array(onnx.load(exported).graph.initializer[0]), np.float16(table)
    )


def test_the_fp32_engine_is_the_reference_for_a_plugin(tmp_path, monkeypatch):
    model, data = PLUGIN.save(tmp_path)
    with pytest.raises(InputError, match=r"'doubled' \(Doubler\).*--plugins"):
        tune(model, data=data, backend="emulate")

    gpu = FaultyTensorRT()
    result = tune(model, backend=gpu, data=data, precisions="fp16", workers=1)
    assert result.policy.evidence.reference == "the fp32 engine of tensorrt 8.6.0"
    assert result.outcome.winner.plan.pinned == {"doubled", "square", "variance", "root", "unit"}
    assert verify(result.written[0], backend=gpu).passed
    typed = onnx.load(export(result.written[0]).path)
    onnx.checker.check_model(typed, full_check=True)
    assert "Doubler" in [node.op_type for node in typed.graph.node]

    with result.written[0].open("a") as policy:
        policy.write("  plugins: {libdoubler.so: abc}\n")
    with pytest.raises(InputError, match="never loads code"):
        verify(result.written[0], backend=gpu)


def test_a_plugin_with_several_outputs_of_which_some_are_integers(tmp_path, monkeypatch):
    proto = parse(
        """(float[1,100,4] boxes, float[1,100] logits) => (float[1,5] kept, int64[1,5] places, float[1,1,5,4] chosen)
        <int64[1] five = {5}> {
            scores = Sigmoid(logits)  kept, places = Selector_TRT(scores, five)
            chosen = Gather<axis=1>(boxes, places) }"""
    )
    ladder = np.linspace(-30, 2, 100, dtype=np.float32)
    model, data = Example(proto, lambda seed: {"boxes": normal(1, 100, 4), "logits": np.roll(ladder, seed)[None]}).save(
        tmp_path
    )
    gpu = FaultyTensorRT()
    result = tune(model, backend=gpu, data=data, precisions="fp16", workers=1)
    assert (result.policy.precision.default, result.outcome.winner.plan.pinned) == ("fp16", {"scores", "kept"})
    assert result.policy.evidence.metrics["places"]["equal"] == 0


def test_an_exported_graph_can_be_converted_again(tmp_path):
    model, data = HEALTHY.save(tmp_path)
    for precision, element in [("fp16", TensorProto.FLOAT16), ("bf16", TensorProto.BFLOAT16)]:
        model = export(tune(model, data=data, backend="emulate", precisions=precision).written[0]).path
        onnx.checker.check_model(model, full_check=True)
        assert {tensor.data_type for tensor in onnx.load(model).graph.initializer} == {element}


def with_external_weights(folder, location, **entries):
    proto = onnx.ModelProto.FromString(HEALTHY.model.SerializeToString())
    tensor = proto.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    folder.mkdir(exist_ok=True)
    (folder / "model.onnx").write_bytes(proto.SerializeToString())
    return folder / "model.onnx"


@pytest.mark.parametrize("location", ["../outside.bin", "ABSOLUTE", "link.bin", "linked/outside.bin"])
@pytest.mark.parametrize("place", ["initializer", "body", "attribute"])
def test_no_weights_are_read_from_outside_the_models_folder(tmp_path, location, place):
    WEIGHT.tofile(outside := tmp_path / "outside.bin")
    path = with_external_weights(tmp_path / "repo", location.replace("ABSOLUTE", str(outside)))
    (path.parent / "link.bin").symlink_to(outside)
    (path.parent / "linked").symlink_to(tmp_path)
    if place != "initializer":
        tensor, proto = onnx.load(path, load_external_data=False).graph.initializer[0], in_branches().model
        body = proto.graph.node[1].attribute[0].g
        if place == "body":
            body.initializer.append(tensor)
        else:
            body.node.append(onnx.helper.make_node("Constant", [], ["unused"], value=tensor))
        path.write_bytes(proto.SerializeToString())
    with pytest.raises(InputError, match="outside its folder"):
        load_model(path, tmp_path)


def test_the_links_of_the_hugging_face_cache_are_followed(tmp_path):
    blob = with_external_weights(tmp_path / "blobs", "model.onnx_data").rename(tmp_path / "blobs" / "aa")
    WEIGHT.tofile(tmp_path / "blobs" / "bb")
    (snapshot := tmp_path / "snapshot").mkdir()
    (snapshot / "model.onnx").symlink_to(blob)
    (snapshot / "model.onnx_data").symlink_to(tmp_path / "blobs" / "bb")
    np.testing.assert_array_equal(load_model(snapshot / "model.onnx", tmp_path)[0].values("w"), WEIGHT)


@pytest.mark.parametrize(
    ("entries", "message"),
    [({"offset": 4}, "cut short"), ({"length": 8}, "does not fit"), ({"offset": -4}, "does not fit")],
)
def test_weights_that_do_not_fit_their_file(tmp_path, entries, message):
    WEIGHT.tofile(tmp_path / "w.bin")
    with pytest.raises(InputError, match=message):
        load_model(with_external_weights(tmp_path, "w.bin", **entries), tmp_path)


def nested_functions(depth, innermost):
    header = '<domain: "f", opset_import: ["": 17, "f": 1]>'
    levels = [f"{header} F{n} (a) => (c) {{ b = f.F{n + 1}(a)  c = f.F{n + 1}(b) }}" for n in range(depth)]
    return onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17, "f": 1]> g (float[8,64] x) => (float[8,64] y) { y = f.F0(x) }'
        + "".join([*levels, f"{header} F{depth} (a) => (c) {{ c = {innermost}(a) }}"])
    )


@pytest.mark.parametrize(
    ("proto", "message"),
    [
        (nested_functions(40, "Neg"), "nodes, over the limit"),
        (nested_functions(1, "f.F0"), "calls itself"),
        (parse("(float[8,64] x) => (bfloat16[8,64] y) { y = Cast<to=16>(x) }"), "fp32, fp16, integer or boolean"),
        (
            parse("(float[8,64] x) => (float[8,64] y) { noise = RandomNormalLike<seed=1.0>(x)  y = Add(x, noise) }"),
            r"'noise' \(RandomNormalLike\) draws random numbers",
        ),
    ],
)
def test_what_cannot_be_tuned_is_refused_with_the_reason(tmp_path, proto, message):
    model, data = Example(proto, rows).save(tmp_path)
    with pytest.raises(InputError, match=message):
        tune(model, data=data, backend="emulate")
