"""The operators of ai.onnx.ml, against onnxruntime."""

import pickle

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx_helpers import Free, assert_close, floats, ints, noise, one_node, run, run_onnxruntime, texts

import plait

NAN, INF = float("nan"), float("inf")
MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
# Rows and thresholds are drawn from these few numbers, so that every kind of tie occurs.
EDGES = floats(-INF, -1.5, -1e-45, -0.0, 0, 1e-45, 0.25, 1, 3, INF, NAN)


def node(op_type, *operands, version=3, **options):
    proto, feeds = one_node(op_type, *operands, **options)
    proto.graph.node[0].domain = "ai.onnx.ml"
    proto.opset_import.append(helper.make_opsetid("ai.onnx.ml", version))
    return proto, feeds


def case(op_type, *operands, **options):
    return pytest.param(*node(op_type, *operands, **options), id=op_type)


def listed(*shape):
    return noise(*shape).ravel().tolist()


def forest(prefix, targets, *, trees=5, depth=4, modes=MODES, votes_a_leaf=1, positive=False):
    """The attributes of random, lopsided trees in the older form."""
    random, nodes, votes = np.random.default_rng([trees, depth, targets]), [], []

    def grow(tree, start, levels):
        nodes.append(row := [tree, len(nodes) - start, "LEAF", 0, 0.0, 0, 0, 0])
        if levels:
            row[2:6] = str(random.choice(modes)), random.integers(4), random.choice(EDGES), random.integers(2)
            sides = [levels - 1, random.integers(min(levels, 3))]
            row[6:] = (grow(tree, start, side) for side in random.permutation(sides))
        else:
            for target in (tree + np.arange(votes_a_leaf)) % targets:
                votes.append([tree, row[1], target, random.random() / trees if positive else random.normal()])
        return row[1]

    for tree in range(trees):
        grow(tree, len(nodes), depth if tree != 2 else 0)
    fields = "treeids nodeids modes featureids values missing_value_tracks_true truenodeids falsenodeids"
    names = [f"nodes_{n}" for n in fields.split()] + [f"{prefix}_{n}" for n in ("treeids", "nodeids", "ids", "weights")]
    columns = [*zip(*nodes, strict=True), *zip(*votes, strict=True)]
    return {name: np.array(column).tolist() for name, column in zip(names, columns, strict=True)}


ROWS = Free(np.random.default_rng(1).choice(EDGES, (300, 5)), 0)


def regressor(targets=1, *, x=ROWS, shape=None, **attrs):
    return case("TreeEnsembleRegressor", x, n_targets=targets, **forest("target", targets, **(shape or {})) | attrs)


def classifier(targets, *, shape=None, **attrs):
    return case("TreeEnsembleClassifier", ROWS, outputs=2, **forest("class", targets, **(shape or {})), **attrs)


def newer(dtype, **attrs):
    tensors = {
        "nodes_modes": np.uint8([6, 0, 6, 3]),
        "nodes_splits": np.array([0, 0.25, 0, -1.5], dtype),
        "membership_values": np.array([1, 3, 0, NAN, 3, NAN], dtype),
        "leaf_weights": np.array([0.1, 0.2, -0.4], dtype),
    }
    lists = {
        "nodes_featureids": [0, 1, 2, 3],
        "nodes_truenodeids": [1, 0, 1, 0],
        "nodes_trueleafs": [0, 1, 1, 1],
        "nodes_falsenodeids": [2, 1, 2, 2],
        "nodes_falseleafs": [0, 1, 1, 1],
        "nodes_missing_value_tracks_true": [1, 0, 0, 1],
        "leaf_targetids": [0, 1, 1],
        "tree_roots": [0, 3],
    }
    tensors = {name: numpy_helper.from_array(array) for name, array in tensors.items()}
    return case("TreeEnsemble", ROWS.array.astype(dtype), version=5, n_targets=2, **tensors | lists | attrs)


TREES = [
    regressor(base_values=[0.5]),
    regressor(shape={"depth": 21, "trees": 19, "modes": MODES[:1]}, aggregate_function="AVERAGE"),
    regressor(3, shape={"votes_a_leaf": 2}, aggregate_function="MIN", base_values=[1.0, 2.0, 3.0]),
    regressor(7, aggregate_function="MAX", post_transform="SOFTMAX_ZERO"),
    regressor(x=np.arange(-6, 6, dtype=np.float32).reshape(3, 4), shape={"positive": True}, post_transform="PROBIT"),
    classifier(3, classlabels_int64s=[7, 5, 9], post_transform="SOFTMAX", base_values=[0.1, 0.2, 0.3]),
    classifier(3, shape={"votes_a_leaf": 3}, classlabels_strings=["a", "", "c"], post_transform="LOGISTIC"),
    classifier(1, shape={"positive": True}, classlabels_int64s=[0, 1]),
    classifier(1, classlabels_strings=["no", "yes"], post_transform="LOGISTIC", base_values=[0.3]),
    classifier(1, classlabels_int64s=[0, 1]),
    newer(np.float32),
    newer(np.float64, aggregate_function=0),
]

X = Free(noise(9, 4), 0)


def machine(counts, **attrs):
    classes, total = len(counts), sum(counts)
    pairs = classes * (classes - 1) // 2
    attrs |= {"prob_a": listed(pairs), "prob_b": listed(1, pairs)} if attrs.pop("probable", False) else {}
    vectors = {"support_vectors": listed(total, 4), "coefficients": listed(classes - 1, total), "rho": listed(pairs, 1)}
    labels = {"classlabels_ints": list(range(3, 3 + classes)), "vectors_per_class": counts}
    return case("SVMClassifier", X, outputs=2, kernel_params=[0.3, 0.5, 3.0], **vectors, **labels, **attrs)


SUPPORTS = {"support_vectors": listed(6, 4), "coefficients": listed(6), "n_supports": 6, "rho": [0.2]}
LINES = {"coefficients": listed(3, 4), "intercepts": listed(3)}
LINEAR = [
    case("LinearRegressor", X, targets=3, **LINES),
    case("LinearClassifier", X, outputs=2, classlabels_strings=list("abc"), post_transform="SOFTMAX", **LINES),
    case("LinearClassifier", ints(1, 2, 0, -1), outputs=2, classlabels_ints=[4, 5, 6], **LINES),
    case("LinearClassifier", X, outputs=2, classlabels_ints=[4, 5], coefficients=listed(4), intercepts=[0.1]),
    case("SVMRegressor", X, kernel_type="RBF", kernel_params=[0.3, 0.0, 0.0], **SUPPORTS),
    case("SVMRegressor", X, kernel_type="SIGMOID", kernel_params=[0.3, 0.1, 0.0], one_class=1, **SUPPORTS),
    case("SVMRegressor", X, kernel_params=[0.0] * 3, coefficients=listed(4), rho=[0.2]),
    machine([2, 3], kernel_type="RBF"),
    machine([2, 3], kernel_type="LINEAR", probable=True),
    machine([2, 1, 3, 2], kernel_type="POLY"),
    machine([2, 1, 3, 2], kernel_type="RBF", probable=True),
    case("SVMClassifier", X, outputs=2, classlabels_ints=[4, 5, 6], coefficients=listed(3, 4), rho=[0.2],
         kernel_params=[0.0] * 3),
]  # fmt: skip

WORDS, NUMBERS = Free(texts("b", "?", "a", "")), ints(5, 0, -3, 9, 1)
FEATURES = [
    case("ArrayFeatureExtractor", X, ints(3, 0)),
    case("ArrayFeatureExtractor", WORDS, np.array([[2], [0]])),
    case("Binarizer", X, threshold=0.3),
    case("FeatureVectorizer", X, noise(9, 1), noise(9, 3), inputdimensions=[2, 3, 3]),
    case("Imputer", ROWS, imputed_value_floats=listed(5), replaced_value_float=NAN),
    case("Imputer", NUMBERS[None], imputed_value_int64s=[7], replaced_value_int64=9),
    *(case("Normalizer", np.float32([[1, -4, 2], [0, 0, 0]]), norm=norm) for norm in ("MAX", "L1", "L2")),
    case("Scaler", X, offset=listed(4), scale=listed(1, 4)),
    case("Scaler", NUMBERS, offset=[1.5], scale=[2.0]),
    case("CategoryMapper", WORDS, cats_strings=["a", "b"], cats_int64s=[5, 9]),
    case("CategoryMapper", NUMBERS, cats_strings=["a", "b"], cats_int64s=[5, 9], default_string="none"),
    case("LabelEncoder", WORDS, version=1, classes_strings=["a", "b"], default_int64=8),
    case("LabelEncoder", NUMBERS, version=1, classes_strings=["a", "b"]),
    case("LabelEncoder", NUMBERS, keys_int64s=[9, -3, 4, 7, 0], values_floats=listed(5), default_float=2.0),
    case("LabelEncoder", EDGES, version=4, keys_floats=[3.0, NAN, -INF, 0.0], values_strings=list("abcd")),
    case("OneHotEncoder", WORDS, cats_strings=["a", "b", "c"]),
    case("OneHotEncoder", np.float32([[1.2, 4], [9, 0]]), cats_int64s=[4, 1, 0]),
]


@pytest.mark.parametrize(("proto", "feeds"), [*TREES, *LINEAR, *FEATURES])
def test_agrees_with_onnxruntime(proto, feeds):
    assert_close(run("run", proto, feeds), run_onnxruntime(proto, feeds))


@pytest.mark.parametrize("labels", [{"classlabels_int64s": [4, 2, 7, 1]}, {"classlabels_strings": list("wxyz")}])
def test_zip_map_gives_a_dict_a_row(labels, path):
    proto, feeds = node("ZipMap", X, **labels)
    assert run(path, proto, feeds) == run_onnxruntime(proto, feeds)


@pytest.mark.parametrize(
    ("op_type", "given", "attrs"),
    [
        ("DictVectorizer", {"b": 1.5, "?": 2.0, "a": 3.0}, {"string_vocabulary": list("acb")}),
        ("DictVectorizer", {4: 1.5}, {"int64_vocabulary": [9, 4]}),
        ("CastMap", {4: 1.5, 1: 2.5}, {"cast_to": "TO_INT64"}),
        ("CastMap", {3: 1.5, 1: 2.5}, {"map_form": "SPARSE", "max_map": 5}),
        ("CastMap", {3: 1.5, 1: 2.5}, {"map_form": "SPARSE", "max_map": 5, "cast_to": "TO_STRING"}),
    ],
)
def test_a_map_becomes_a_row(op_type, given, attrs):
    proto, _ = node(op_type, floats(0), **attrs)
    key = TensorProto.STRING if "a" in given else TensorProto.INT64
    proto.graph.input[0].type.CopyFrom(helper.make_map_type_proto(key, helper.make_tensor_type_proto(1, None)))
    assert_close(run("run", proto, {"x0": given}), run_onnxruntime(proto, {"x0": given}))


def test_a_map_of_strings_is_cast_by_a_model_that_pickles():
    proto, _ = node("CastMap", floats(0), cast_to="TO_INT64")
    strings = helper.make_tensor_type_proto(TensorProto.STRING, None)
    proto.graph.input[0].type.CopyFrom(helper.make_map_type_proto(TensorProto.INT64, strings))
    model, feeds = plait.load(proto), {"x0": {4: "7", 1: "-2.5"}}
    assert model.run(feeds)["y0"].tolist() == [[-2, 7]]
    assert pickle.loads(pickle.dumps(model)).run(feeds)["y0"].tolist() == [[-2, 7]]


def test_an_unknown_category_is_an_error_unless_zeros_are_allowed(path):
    with pytest.raises(plait.Error, match="the node"):
        run(path, *node("OneHotEncoder", NUMBERS, cats_int64s=[5, 0], zeros=0))


def test_a_margin_whose_weights_happen_to_be_positive_is_still_a_margin():
    shape = {"shape": {"positive": True}, "classlabels_int64s": [0, 1]}
    _, plain = run("interpret", *classifier(1, **shape).values)
    labels, chances = run("interpret", *classifier(1, post_transform="LOGISTIC", **shape).values)
    assert_close([labels, chances[:, 1]], [np.ones(300, np.int64), 1 / (1 + np.exp(-plain[:, 1]))])


def test_transforms_are_numbered_as_in_the_standard():
    """onnxruntime has these two the other way round."""
    plain, softmax, logistic = (run("interpret", *newer(np.float64, post_transform=n).values)[0] for n in range(3))
    assert_close([softmax, logistic], [np.exp(plain) / np.exp(plain).sum(1, keepdims=True), 1 / (1 + np.exp(-plain))])


def test_classes_with_equal_votes_tie_in_any_order():
    classes = np.random.default_rng(0).permutation(np.arange(300) % 3).tolist()
    trees, zeros = list(range(300)), [0] * 300
    attrs = {f"nodes_{name}": zeros for name in ("nodeids", "featureids", "truenodeids", "falsenodeids")}
    attrs |= {"nodes_treeids": trees, "nodes_modes": ["LEAF"] * 300, "nodes_values": [0.0] * 300}
    attrs |= {"class_treeids": trees, "class_nodeids": zeros, "class_ids": classes, "class_weights": [1 / 300] * 300}
    labels, scores = run("run", *node("TreeEnsembleClassifier", X, outputs=2, classlabels_int64s=[4, 5, 6], **attrs))
    assert (set(labels), len(set(scores.flat))) == ({4}, 1)


COUNT = len(forest("target", 1)["nodes_treeids"])


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (regressor(nodes_truenodeids=[0] * COUNT), "in a circle"),
        (regressor(nodes_truenodeids=[999] * COUNT), "node 999 of tree 0"),
        (regressor(nodes_nodeids=[0] * COUNT), "listed twice"),
        (regressor(nodes_featureids=[-1] * COUNT), "features numbered from 0"),
        (regressor(nodes_featureids=[5] * COUNT), "at least 6 features"),
        (regressor(nodes_values=[1.0]), "lists of one length"),
        (regressor(nodes_truenodeids=[1], nodes_falsenodeids=[1]), "lists of one length"),
        (regressor(nodes_modes=["BRANCH"] * COUNT), "each mode"),
        (newer(np.float32, leaf_targetids=[0, 1, 2]), "targets from 0 up to 2"),
        (newer(np.float32, tree_roots=[4]), "roots from 0 up to 4"),
        (case("LinearRegressor", X, coefficients=listed(5)), "5 features"),
        (case("LabelEncoder", X, keys_strings=["a"], values_int64s=[1]), "like its keys"),
    ],
)
def test_a_malformed_model_is_refused(bad, message):
    with pytest.raises(plait.Error, match=message):
        plait.load(bad.values[0])
