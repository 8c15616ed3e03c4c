"""The small models that the tests of inspection share."""

from onnx import helper
from onnx_helpers import graph_of, info, model_of, noise

#: It would end a string, a script or a label, start a tag or an entity, clear a terminal, and turn text round.
HOSTILE = '"]; x [label="\\N\\"</script><img src=x onerror=\'window.hit=1\'><!--&lt;${data}\x1b[2J\x9b\n\u202e'
ESCAPED = HOSTILE.replace("\x1b", r"\x1b").replace("\x9b", r"\x9b").replace("\n", r"\n").replace("\u202e", r"\u202e")


def node(op, inputs, name, **attrs):
    """A node whose one output is called after it."""
    return helper.make_node(op, inputs, [f"{name}:0"], name, **attrs)


def layers(count=5, width=8, change=None):
    """`count` times MatMul, Add and Tanh, on float32[batch, width]. `change` may edit the nodes and weights."""
    nodes, weights, last = {}, {}, "x"
    for i in range(count):
        weights |= {f"w{i}": noise(count, width, width)[i] / width**0.5, f"b{i}": noise(count, width)[i]}
        nodes[f"dot{i}"] = node("MatMul", [last, f"w{i}"], f"dot{i}")
        nodes[f"add{i}"] = node("Add", [f"dot{i}:0", f"b{i}"], f"add{i}")
        nodes[f"tanh{i}"] = node("Tanh", [f"add{i}:0"], f"tanh{i}")
        last = f"tanh{i}:0"
    if change:
        change(nodes, weights)
    return model_of(graph_of(nodes.values(), [info("x", ["batch", width])], [last], weights))


def hostile():
    nodes = [helper.make_node("Relu", [HOSTILE], [f"t{HOSTILE}"], HOSTILE), node("Exp", [f"t{HOSTILE}"], "exp")]
    return model_of(graph_of(nodes, [info(HOSTILE, [HOSTILE, 3])], ["exp:0"]))
