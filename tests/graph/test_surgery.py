"""A round trip through onnx-graphsurgeon loses nothing."""

import onnx
import pytest
from graphs import BRANCHING, load, normal, parse
from kinds import KINDS
from onnx import AttributeProto, GraphProto

from precision_tuner.graph.model import nested_graphs
from precision_tuner.graph.surgery import Surgery
from precision_tuner.graph.weights import is_external


def contents(graph):
    """All that it holds, with the attributes of each node in one order."""
    graph = GraphProto.FromString(graph.SerializeToString())
    for node in (node for body in nested_graphs(graph) for node in body.node):
        node.attribute.sort(key=lambda entry: entry.name)
    return onnx.printer.to_text(graph)


@pytest.mark.parametrize("example", [BRANCHING, *KINDS.values()], ids=["branching", *KINDS])
def test_an_untouched_graph_comes_back_as_it_was_and_nothing_is_printed(tmp_path, capsys, example):
    model = load(example.model, tmp_path)
    assert contents(Surgery(model).finish().proto.graph) == contents(model.proto.graph)
    assert capsys.readouterr() == ("", "")


def test_metadata_odd_attributes_and_weights_on_disk_survive_an_edit(tmp_path):
    proto = parse("(float[2,64] x) => (float[2,64] y) { h = MatMul(x, w)  y = Relu(h) }", w=normal(64, 64))
    model = load(proto, tmp_path)
    product = model.nodes["h"]
    product.doc_string = "as exported"
    product.metadata_props.add(key="pkg.torch.onnx.name_scopes", value="['encoder']")
    product.attribute.add(name="none", type=AttributeProto.INTS)
    product.attribute.add(name="blob", type=AttributeProto.STRING, s=b"\xff\x00")
    product.attribute.append(onnx.helper.make_attribute("type", onnx.helper.make_tensor_type_proto(1, [2])))
    surgery = Surgery(model)
    surgery.add_after(surgery.nodes["y"], "Neg")
    edited = surgery.finish()
    assert (edited.nodes["h"], edited.constants) == (product, model.constants)
    assert is_external(edited.constants["w"])


def test_a_new_node_runs_as_soon_as_its_inputs_exist_and_an_unread_one_is_dropped(tmp_path):
    surgery = Surgery(load(parse("(float[2] x) => (float[2] y) { a = Exp(x)  b = Neg(a)  y = Abs(b) }"), tmp_path))
    surgery.expose(surgery.add("Sin", surgery.add("Cos", surgery.nodes["a"].outputs[0])))
    surgery.add("Tan", surgery.sources["x"])
    assert [node.op_type for node in surgery.finish().nodes.values()] == ["Exp", "Cos", "Sin", "Neg", "Abs"]
